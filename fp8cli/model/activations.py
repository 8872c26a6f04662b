"""The activation functions that the fused kernels have, and the experts' gate, which is recognised by running it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.compat.hf_experts import gate_of
from fp8cli.compat.torch_ops import default_torch_state

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}
_CPU = torch.device("cpu")


class Gate(NamedTuple):
    """function(gate) * up, from [rows, 2I] to [rows, I]. The defaults give SwiGLU, and gpt-oss uses all the others."""

    function: str = "silu"
    is_interleaved: bool = False  # Gate and up alternate by column, and are not side by side.
    offset: float = 0.0  # This is added to up.
    sharpness: float = 1.0  # The function becomes function(sharpness * gate) / sharpness.
    limit: float = math.inf  # First, gate is clamped from above, and up from both sides.

    def halves(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return gate and up, clamped and offset."""
        gate, up = (x[:, ::2], x[:, 1::2]) if self.is_interleaved else x.chunk(2, dim=1)
        return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit) + self.offset

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.halves(x)
        return FUNCTIONS[self.function](gate * self.sharpness) / self.sharpness * up


def describe_gate(experts: Any) -> Gate | None:
    """Return what the experts compute between their two projections, or None if it is no Gate."""
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return None
    if any(True for child in experts.children() for _ in child.parameters()):  # For example, a learned activation.
        return None
    numbers = [float(x) for x in vars(experts).values() if type(x) is float and x > 0]
    with default_torch_state(_CPU), torch.no_grad():
        x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0), device=_CPU, dtype=torch.float32)
        x *= torch.tensor([[1e-2], [1], [10], [1e3]], device=_CPU)  # The last row hits any clamp.
        try:
            observed = gate_of(experts)(x.clone())
        except Exception:
            return None
        choices = itertools.product(FUNCTIONS, (False, True), (0.0, 1.0), (1.0, *numbers), (math.inf, *numbers))
        gates = itertools.starmap(Gate, choices) if observed.shape == (4, 16) else ()
        return next((gate for gate in gates if _computes(gate, x, observed)), None)


def _computes(gate: Gate, x: torch.Tensor, observed: torch.Tensor) -> bool:
    """Compare relative to gate * up. In GELU's negative tail, the result is mostly rounding, which varies by kernel."""
    return bool(((gate(x) - observed).abs() <= 1e-5 * torch.mul(*gate.halves(x)).abs()).all())
