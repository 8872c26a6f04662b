"""Draws a run's losses as an SVG image, which the Hub shows in a model card."""

import statistics
from collections.abc import Sequence

Points = Sequence[tuple[float, float]]  # each a step and its loss

_WIDTH, _HEIGHT = 640, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 610, 40, 280
_MOST_POINTS = 300
_TRAINING, _HELD_OUT = "#2563eb", "#d97706"


def loss_plot(training: Points, held_out: Points) -> str:
    """In a long run, a point is the mean of several steps."""
    training, held_out = _averaged(training), _averaged(held_out)
    losses = [loss for _, loss in (*training, *held_out)] or [0.0]
    low, high, last = min(losses), max(losses), max((step for step, _ in (*training, *held_out)), default=1)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / max(last, 1):.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / (high - low or 1):.1f}"

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for quarter in range(5):
        loss, step = low + (high - low) * quarter / 4, round(last * quarter / 4)
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:.4g}</text>')
        parts.append(f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{_BOTTOM + 34}" text-anchor="middle">step</text>')
    curves = ("training loss", training, _TRAINING), ("held-out loss", held_out, _HELD_OUT)
    for index, (name, points, color) in enumerate(curve for curve in curves if curve[1]):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        parts.append(f'<text x="{_LEFT + 110 * index}" y="22" fill="{color}">{name}</text>')
    parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="2.5" fill="{_HELD_OUT}"/>' for step, loss in held_out]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="12">', *parts, "</svg>\n"])


def _averaged(points: Points) -> Points:
    size = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(loss for _, loss in group)) for group in groups]
