"""Turns the events of a run's processes into its report, and decides whether float8 ran. Imports no torch."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp8cli.model.names import fold_repeats
from fp8cli.patching.shared_folder import Event, SharedFolder


class Report(NamedTuple):
    lines: list[str]
    error: str | None  # the first error that a worker raised
    fault: str | None  # why this does not count as a float8 run


@dataclass(frozen=True)
class _Process:
    events: Sequence[Event]

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def last(self, fact: str, default: int) -> int:
        return next((event[fact] for event in reversed(self.events) if fact in event), default)

    @property
    def world_and_rank(self) -> tuple[int, int]:
        return self.last("world", 1), self.last("rank", 0)


def read_report(folder: SharedFolder) -> Report:
    if not folder.exists():
        return Report([], None, f"Nothing is known of float8: {folder.path} was deleted. Point TMPDIR elsewhere.")
    processes = sorted(map(_Process, folder.events()), key=lambda process: process.world_and_rank)
    error = next(iter(_facts(processes, "error")), None)
    if folder.settings().options.get("recipe") == "bf16":
        return Report(["No float8, as --recipe bf16 asks."], error, None)
    ran = [process for process in processes if process.all("products")]
    lines = [*_model_lines(processes), *_facts(processes, "note"), *_cautions(ran)]
    if not ran:
        return Report(lines, error, f"No float8 matmul was seen to run. {error or _likely_cause(folder, processes)}")
    return Report(lines, error, _rank_without_float8(processes, ran))


def _facts(processes: Sequence[_Process], kind: str, fact: str = "text") -> list[Any]:
    return list(dict.fromkeys(event[fact] for process in processes for event in process.all(kind)))


def _model_lines(processes: Sequence[_Process]) -> Iterator[str]:
    """Yield a line for each rank and model. Ranks with the same details share the lines beneath."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for process in processes:
        rank = "rank {1} of {0}".format(*process.world_and_rank)
        plans = {event["model"]: event for event in process.all("planned")}
        for plan in plans.values():
            summary, details = _describe(plan, process)
            groups[details].append(f"{rank}: {summary}")
        if process.all("products") and not plans:
            groups[()].append(f"{rank}: float8 matmuls ran, in layers that the command converted itself")
    for details, summaries in groups.items():
        yield from (line + f" ({count} times)" * (count > 1) for line, count in Counter(summaries).items())
        yield from details


def _describe(plan: Event, process: _Process) -> tuple[str, tuple[str, ...]]:
    counts = Counter(action for _, action, _ in plan["layers"])
    devices = [event["device"] for event in process.all("products") if event["by"] == plan["by"]]
    seen = {event["layer"] for event in process.all("ran") if event["model"] == plan["model"]}
    rows = [
        (name or "the model", ({"pad": "padded", "skip": "skipped"}.get(action, "converted"), reason))
        for name, action, reason in plan["layers"]
        if reason != "fits"
    ]
    if plan["by"] == "fp8cli":
        planned = [name for name, action, _ in plan["layers"] if action != "skip"]
        idle = [name for name in planned if name not in seen]
        proof = f"float8 matmuls ran in {len(planned) - len(idle)} of {len(planned)} layers"
        cause = "no gradient went through it" if plan.get("is_exact") else "it was not called"
        rows += [(name, ("never ran", f"{cause}, or its weight was used directly")) for name in idle]
    else:
        proof = "float8 matmuls ran" if devices else "no float8 matmul ran"
    where = f"on {plan['arch']}" + ", emulated" * plan["emulated"]
    if "cpu" in devices and not plan["emulated"]:
        where = "on the CPU"
    recipe = plan["recipe"] + " with a bf16 forward" * plan.get("is_exact", False)
    summary = (
        f"{plan['name']} ({plan['plugin']}; {recipe} {where}): "
        f"{counts['convert']} converted, {counts['pad']} padded, {counts['skip']} skipped; {proof}"
    )
    folded = sorted(fold_repeats(rows), key=lambda row: row[1][0]) + _block_rows(plan, process)
    width = max((len(name) for name, _ in folded), default=0)
    return summary, tuple(f"  {what:9}  {name:{width}}  {reason}" for name, (what, reason) in folded)


def _block_rows(plan: Event, process: _Process) -> list[tuple[str, tuple[str, str]]]:
    """Count the blocks that always ran fused, and those that the plan or a call left unfused, by reason."""
    calls = [event for event in process.all("block") if event["model"] == plan["model"]]
    fell_back = {event["index"]: event["why_unfused"] for event in calls if event["why_unfused"]}
    fused = {event["index"] for event in calls} - fell_back.keys()
    unfused = Counter(plan.get("unfused", {})) + Counter(fell_back.values())
    unfused["never called for training, or compiled as a whole graph"] = plan.get("fused", 0) - len(
        fused | {*fell_back}
    )
    rows = [(len(fused), "fused", "in every call"), *((count, "unfused", why) for why, count in unfused.items())]
    return [(f"{count} block{'s' * (count > 1)}", (what, why)) for count, what, why in rows if count > 0]


def _cautions(ran: Sequence[_Process]) -> Iterator[str]:
    if not all(_facts(ran, "planned", "emulated")):
        yield "Only fp8 train has the CUDA graph, the weight-cast cache and the faster AdamW, which need its own loop."
    planned = max(filter(None, _facts(ran, "planned", "tokens")), default=0)
    largest = max(_facts(ran, "tokens", "count"), default=0)
    if 0 < largest <= planned // 2:
        yield (
            f"Layers were chosen for {planned} tokens a batch, but the largest had {largest}, where float8 may be "
            f"slower than bf16. Add --tokens {largest} to choose for that."
        )
    for world, ranks in _ranks(ran).items():
        if len(ranks) < world:
            yield f"Float8 was seen on {len(ranks)} of {world} ranks. Other machines need an fp8 run of their own."


def _ranks(processes: Sequence[_Process]) -> dict[int, set[int]]:
    """Group the ranks by world size, which tells apart the jobs of a command that starts several."""
    ranks = defaultdict(set)
    for world, rank in (process.world_and_rank for process in processes):
        ranks[world].add(rank)
    return ranks


def _rank_without_float8(processes: Sequence[_Process], ran: Sequence[_Process]) -> str | None:
    for world, ranks in _ranks(ran).items():
        if idle := sorted(_ranks(processes)[world] - ranks):
            return (
                f"No float8 matmul ran on rank {', '.join(map(str, idle))} of {world}, though it did on others. "
                "Every rank must hand its model to the framework, and train it."
            )
        expected = max(process.last("local_world", 0) for process in ran if process.world_and_rank[0] == world)
        # If the job's launcher started `fp8 run`, and not the reverse, this run sees only its own rank.
        if len(ranks) < expected and "LOCAL_RANK" not in os.environ:
            return (
                f"Float8 ran on only {len(ranks)} of this machine's {expected} ranks. The patches did not reach the "
                "others: start them with the same Python, and keep PYTHONPATH."
            )
    return None


def _likely_cause(folder: SharedFolder, processes: Sequence[_Process]) -> str:
    started, patched = folder.marks("started"), _facts(processes, "patched", "package")
    foreign = folder.marks("foreign-target") or ([] if patched else folder.marks("foreign"))
    if foreign:
        return (
            f"The command ran {foreign[0]}, in another environment, which does not have fp8cli. "
            "Install this release of it there, with that Python's pip."
        )
    if _facts(processes, "planned", "name"):
        return "Layers were converted, but never called: the command did not train, or replaced them afterwards."
    if left := _facts(processes, "left"):
        return left[0]
    narrowed = ", ".join(folder.settings().plugins)
    remedy = f"Only these plugins were active: {narrowed}." if narrowed else "fp8 plugins lists the patch points."
    remedy = " ".join([remedy, *_facts(processes, "broken")])
    if patched:
        return (
            f"The command imported {' and '.join(sorted(patched))}, but no model to train reached a patch point. "
            f"In a loop of your own, call fp8cli.convert(model). {remedy}"
        )
    if started:
        return (
            "The command imported no framework that a plugin waits for. In a loop of your own, call "
            f"fp8cli.convert(model). {remedy}"
        )
    return (
        "No Python process of the command loaded the patches. They travel in PYTHONPATH: python -I, -E and -S ignore "
        "it, and a script may overwrite it. For a container or another machine, start fp8 run in there."
    )
