"""Runs a block's own forward with some of its ops replaced by fused units.

A TorchFunctionMode sees each op. One that belongs to a unit is skipped, and returns a placeholder of the right shape,
until the op that gives a unit's output: the unit runs there. Should the forward do anything else with a placeholder,
the skipped ops are run after all, so the result is right whatever path the model's code takes.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fp8cli.errors import Fp8Error
from fp8cli.fusion.gathering import CannotFuseError
from fp8cli.fusion.graph import Graph, Match, Shape, sized
from fp8cli.fusion.intercepting import (
    METADATA,
    Announced,
    apart_from,
    map_tensors,
    tensors_among,
    tensors_and_floats,
)
from fp8cli.fusion.structure import LinearInfo, Modules
from fp8cli.fusion.tracing import Op
from fp8cli.fusion.units.base import Kernel, Unit


class PlannedOp(NamedTuple):
    op: Op
    match: int | None  # the index of the match that has the op, or None for an op on the way to one


@dataclass(frozen=True, eq=False)
class Program:
    """A block's matches, and the table by which a run recognises their ops."""

    matches: tuple[Match, ...]
    steps: dict[Any, list[PlannedOp]]  # by function, the numbers of the inputs that a run knows, and floats; in order
    shapes: dict[int, Shape]
    constant: frozenset[int]  # the inputs that need no gradient, such as the rotary tables
    # These count elements for each token.
    unfused_elements: float  # written by the model's own ops
    opaque_elements: float  # given to attention and other modules, which save them

    @property
    def units(self) -> list[Unit]:
        return [match.unit for match in self.matches]

    @functools.cached_property
    def names(self) -> list[str]:
        """The modules that the units stand in for."""
        return [part.name for unit in self.units for part in unit.parts]

    @functools.cached_property
    def outputs(self) -> frozenset[int]:
        """The tensors that the units give."""
        return frozenset(number for match in self.matches for number in match.outputs)

    @property
    def linears(self) -> list[LinearInfo]:
        return [linear for unit in self.units for group in unit.gemms for linear in group]


def make_program(graph: Graph) -> Program:
    owners = {op: index for index, match in enumerate(graph.matches) for op in match.ops}
    placeholders = {n for match in graph.matches for op in match.ops for n in op.outputs if n not in match.outputs}
    # A torch op is recognised by its inputs, so a run must follow them from the units that they come from.
    followed, pending = set(), [number for op in owners if callable(op.function) for number in op.inputs]
    while pending:
        if (number := pending.pop()) not in followed and graph.is_followed(number):
            followed.add(number)
            pending += [] if graph.producer[number] in owners else graph.producer[number].inputs
    ops = [op for op in graph.ops if op in owners or followed & set(op.outputs)]
    known, steps = {number for op in ops for number in op.outputs}, defaultdict(list)
    for op in ops:
        numbers = known if callable(op.function) else placeholders
        function = op.function if callable(op.function) else op.function.name
        steps[function, tuple(n if n in numbers else None for n in op.inputs), op.floats].append(
            PlannedOp(op, owners.get(op))
        )

    def is_read_by_model(number: int) -> bool:
        others = [op for op in graph.users[number] if op not in owners]
        is_read = (not graph.is_view(op) or not op.outputs or any(map(is_read_by_model, op.outputs)) for op in others)
        return number in graph.escaping or any(is_read)

    def per_token(numbers: Any) -> float:
        return sum(graph.tensor(number).numel() for number in numbers) / math.prod(graph.tensor(0).shape[:2])

    inputs = {number for match in graph.matches for number in match.inputs}
    own = [op for op in graph.ops if op not in owners and not isinstance(op.function, LinearInfo)]
    return Program(
        tuple(x._replace(unit=x.unit.for_readers(tuple(map(is_read_by_model, x.outputs)))) for x in graph.matches),
        dict(steps),
        {number: shape for number in placeholders | inputs if (shape := graph.shape(number)) is not None},
        frozenset(number for number in inputs if not graph.tensor(number).requires_grad),
        per_token(n for op in own if op.is_replaceable and not graph.is_view(op) for n in op.outputs),
        per_token(number for op in own if op.function is None for number in op.inputs),
    )


def run_program(
    program: Program,
    kernels: Sequence[Kernel],
    modules: Modules,
    forward: Callable[[], Any],
    x: torch.Tensor,
    warn: Callable[[str], None],
) -> Any:
    """Call the block's `forward` on its input x [B, S, H], with a kernel in place of each match."""
    run = _Interceptor(program, kernels, x, warn)
    try:
        for name in program.names:
            modules[name].__dict__["forward"] = Announced(name, modules[name].forward).announce
        with run:
            result = forward()
        return map_tensors(run.real, result)
    finally:
        for name in program.names:
            modules[name].__dict__.pop("forward", None)


@functools.cache
def _scalar(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty((), dtype=dtype, device=device)


@functools.lru_cache(maxsize=1024)
def _placeholder(program: Program, number: int, sizes: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a tensor whose values nothing reads. Each number has its own, which all blocks and steps share."""
    return _scalar(dtype, device).expand(sized(program.shapes[number], *sizes))


class _Interceptor(TorchFunctionMode):
    def __init__(
        self, program: Program, kernels: Sequence[Kernel], x: torch.Tensor, warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.program, self.kernels, self.warn = program, kernels, warn
        self.sizes, self.device, self.needs_grad = x.shape[:2], x.device, torch.is_grad_enabled()
        self.numbers: dict[int, int] = {}  # by the id of each placeholder and followed tensor
        self.tensors: dict[int, torch.Tensor] = {}  # by number; this also keeps the ids from being reused
        self.skipped: dict[int, tuple[Any, ...]] = {}  # by placeholder's id: function, args, kwargs, which result
        self.inputs: dict[tuple[int, int], torch.Tensor] = {}  # by match and number
        self.results: dict[int, dict[int, torch.Tensor] | None] = {}  # by match and number; None if the unit declined
        self.pending = {key: steps[::-1] for key, steps in program.steps.items()}  # The next one comes last.
        self.has_open_match = False  # Whether the last op of a match gave a placeholder.

    # This runs for each op of each block, while the GPU may be waiting. So it makes few calls, and builds few objects.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Code that compiles itself, as flex attention does, must not trace the rest of this method.
        if (not self.has_open_match and torch.compiler.is_compiling()) or func in METADATA:
            return func(*args, **kwargs)
        tensors, floats = tensors_and_floats(args, kwargs)
        ids, skipped = list(map(id, tensors)), self.skipped
        if type(func) is Announced:
            key = func.name, tuple([self.numbers[x] if x in skipped else None for x in ids]), floats
        else:
            key = func, tuple(map(self.numbers.get, ids)), floats
        if pending := self.pending.get(key):
            op, match = pending.pop()
            if match is None:
                return self._noted(op, apart_from(tensors, func(*args, **kwargs)))
            if (outputs := self._outputs(match, op, tensors, (func, args, kwargs))) is not None:
                return tuple(outputs) if op.returns_sequence else outputs[0]
        if not skipped.keys().isdisjoint(ids):
            args, kwargs = map_tensors(self.real, (args, kwargs))
        return func(*args, **kwargs)

    def _noted(self, op: Op, result: Any) -> Any:
        for number, tensor in zip(op.outputs, tensors_among(result), strict=False):
            self.numbers[id(tensor)], self.tensors[number] = number, tensor
        return result

    def _outputs(self, index: int, op: Op, tensors: list[torch.Tensor], call: Any) -> list[torch.Tensor] | None:
        """Return the results of an op of a match, real or placeholders, or None if the op must run after all."""
        match = self.program.matches[index]
        for number, tensor in zip(op.inputs, tensors, strict=True):
            if number in match.inputs and self.inputs.setdefault((index, number), tensor) is not tensor:
                return None
        gives_output = not self.program.outputs.isdisjoint(op.outputs)
        if gives_output and index not in self.results:
            self.results[index] = self._run_unit(index)
        results = self.results.get(index, {})
        if results is None:
            return None
        outputs: list[torch.Tensor] = []
        self.has_open_match = not gives_output
        for number in op.outputs:
            if number in results:
                tensor = results[number]
            else:
                tensor = _placeholder(self.program, number, self.sizes, tensors[0].dtype, self.device)
                self.skipped[id(tensor)] = (*call, len(outputs))
            self.numbers[id(tensor)], self.tensors[number] = number, tensor
            outputs.append(tensor)
        return outputs

    def _run_unit(self, index: int) -> dict[int, torch.Tensor] | None:
        match = self.program.matches[index]
        try:
            if any((index, number) not in self.inputs for number in match.inputs):
                raise CannotFuseError("it does not run as it was traced")
            outputs = self.kernels[index](*(self.real(self.inputs[index, number]) for number in match.inputs))
        except CannotFuseError as reason:
            self.warn(str(reason))
            return None
        return dict(zip(match.outputs, outputs, strict=True))

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor itself or, for a placeholder, the result of the ops that were skipped."""
        if id(tensor) not in self.skipped:
            return tensor
        if self.needs_grad and not torch.is_grad_enabled():
            raise Fp8Error("A fused block does not run as it was traced, and would lose a gradient. Add --no-fuse.")
        self.warn("it does not run as it was traced")
        function, args, kwargs, position = self.skipped[id(tensor)]
        result = tensors_among(function(*map_tensors(self.real, args), **map_tensors(self.real, kwargs)))[position]
        self.skipped[id(tensor)] = (lambda: result, (), {}, 0)  # A second use must not draw another dropout mask.
        return result
