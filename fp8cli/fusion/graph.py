"""The data flow of a traced block, in which units look for the tensors that their formulas give.

Names prove nothing: Granite scales its residuals, Gemma adds one to its norm weights, and Helium rotates neighbouring
pairs, all in modules that are named as Llama's. So a unit claims ops only if their results equal its own formula's.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from fp8cli.fusion.cloning import set_gain
from fp8cli.fusion.gathering import CannotFuseError
from fp8cli.fusion.structure import LinearInfo, Modules, NormInfo, agree
from fp8cli.fusion.tracing import SETTINGS, Op, Trace, memory_of

if TYPE_CHECKING:
    from fp8cli.fusion.units.base import Unit

# Each dimension is a number, times the batch size if the first flag is set, times the length if the second is.
Shape = tuple[tuple[int, bool, bool], ...]


def sized(shape: Shape, batch: int, length: int) -> list[int]:
    return [size * (batch if by_batch else 1) * (length if by_length else 1) for size, by_batch, by_length in shape]


class Match(NamedTuple):
    """A unit, and its place in a graph."""

    unit: "Unit"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    ops: tuple[Op, ...]


class Graph:
    """A block's traces in all SETTINGS, and the matches so far. Units may use only the `eligible` linears."""

    def __init__(self, traces: Sequence[Trace], modules: Modules, eligible: Collection[str], is_exact: bool) -> None:
        self.traces, self.modules, self.ops, self.is_exact = traces, modules, traces[0].ops, is_exact
        self.matches: list[Match] = []
        self.producer = {number: op for op in self.ops for number in op.outputs}
        self.users: dict[int, list[Op]] = defaultdict(list)
        for op in self.ops:
            for number in dict.fromkeys(op.inputs):
                self.users[number].append(op)
        self.escaping, self.mutated = traces[0].escaping, traces[0].mutated
        called = [op.function for op in self.ops if isinstance(op.function, LinearInfo | NormInfo)]
        self._usable = {x for x in called if called.count(x) == 1 and (isinstance(x, NormInfo) or x.name in eligible)}
        self._claimed: set[Op] = set()

    def tensor(self, number: int) -> torch.Tensor:
        """Return a tensor as traced with several rows of several tokens."""
        return self.traces[1].tensors[number]

    def shape(self, number: int) -> Shape | None:
        """Return how a tensor's shape follows from that of the block's input, or None if it does not."""
        found = []
        for sizes in zip(*(trace.tensors[number].shape for trace in self.traces), strict=True):
            for flags in ((False, False), (True, False), (False, True), (True, True)):
                factors = [sized(((1, *flags),), *trace.tensors[0].shape[:2])[0] for trace in self.traces]
                if all(size == sizes[0] // factors[0] * factor for size, factor in zip(sizes, factors, strict=True)):
                    found.append((sizes[0] // factors[0], *flags))
                    break
            else:
                return None
        return tuple(found)

    def calls(self, kind: type) -> Iterator[Op]:
        """Yield the calls of linears (LinearInfo) or norms (NormInfo) that a unit may still claim."""
        return (op for op in self.ops if isinstance(op.function, kind) and self.is_free(op))

    def is_free(self, op: Op) -> bool:
        is_module = isinstance(op.function, LinearInfo | NormInfo)
        return op.is_replaceable and op not in self._claimed and (not is_module or op.function in self._usable)

    def norm_before(self, number: int) -> Op | None:
        """Return the call of the norm that made a tensor, if a unit may claim it."""
        op = self.producer.get(number)
        return op if op and isinstance(op.function, NormInfo) and self.is_free(op) else None

    def lineage(self, number: int) -> Iterator[int]:
        """Yield a tensor, the one that it was made from, and so on, while each free op has a single input."""
        yield number
        while (op := self.producer.get(number)) and self.is_free(op) and len(op.inputs) == 1:
            if isinstance(op.function, LinearInfo):
                return
            (number,) = op.inputs
            yield number

    def endings(self, number: int) -> Iterator[tuple[int, float]]:
        """Yield each result that may be this tensor times a constant, with the constant, and last the tensor itself."""
        for op in self.users[number]:
            if len(op.inputs) == len(op.outputs) == len(op.floats) == 1 and op.floats[0]:
                yield op.outputs[0], op.floats[0]
        yield number, 1.0

    def is_stream(self, number: int) -> bool:
        """Return whether a tensor is the residual stream: the block's input, or its sum with branches."""
        while (op := self.producer.get(number)) and len(op.inputs) == 2 and self.shape(number) == self.shape(0):
            number = min(op.inputs)  # The stream is the older one.
        return number == 0

    def is_view(self, op: Op) -> bool:
        """Return whether an op shares its input's memory, and so runs no kernel."""
        memories = {memory_of(self.tensor(number)) for number in op.inputs}
        return all(memory_of(self.tensor(number)) in memories for number in op.outputs)

    def is_followed(self, number: int) -> bool:
        """Return whether a tensor comes from a unit by torch's ops alone, so that a run can tell it from others."""
        op = self.producer.get(number)
        if op is None or op in self._claimed:
            return op is not None
        return op.is_replaceable and callable(op.function) and any(map(self.is_followed, op.inputs))

    def claim(self, unit: "Unit", inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        """Add a match if the unit's formula gives these outputs, and nothing else needs the tensors in between."""
        ops = self._ops_between(inputs, outputs)
        if ops is None or {op.function for op in ops if not callable(op.function)} != set(unit.parts):
            return False
        if self.is_exact and not unit.can_be_exact(ops):
            return False
        made = [number for op in ops for number in op.outputs]
        inside = set(made) - set(outputs)
        is_private = all(user in ops for number in inside for user in self.users[number])
        if not is_private or inside & self.escaping or self.mutated & {*inside, *inputs}:
            return False
        # A run meets the ops in order. It must recognise each, and have every input by the time of the first output.
        first_output = min(index for index, op in enumerate(ops) if set(op.outputs) & set(outputs))
        if not set(inputs) <= {number for op in ops[: first_output + 1] for number in op.inputs}:
            return False
        for op in ops:
            if callable(op.function) and not any(number in inside or self.is_followed(number) for number in op.inputs):
                return False
        if any(self.shape(number) is None for number in (*made, *inputs)) or not self._gives(unit, inputs, outputs):
            return False
        self.matches.append(Match(unit, tuple(inputs), tuple(outputs), tuple(ops)))
        self._claimed.update(ops)
        return True

    def _ops_between(self, inputs: Sequence[int], outputs: Sequence[int]) -> list[Op] | None:
        """Return the ops that make the outputs, in order, or None unless they are free and need only these inputs."""
        found, pending = set(), list(outputs)
        while pending:
            if (number := pending.pop()) not in inputs:
                op = self.producer.get(number)
                if op is None or not self.is_free(op):
                    return None
                pending += [] if op in found else op.inputs
                found.add(op)
        return [op for op in self.ops if op in found]

    def _gives(self, unit: "Unit", inputs: Sequence[int], outputs: Sequence[int]) -> bool:
        for trace, setting in zip(self.traces, SETTINGS, strict=True):
            set_gain(self.modules.values(), setting.linears)
            with torch.no_grad():
                try:
                    expected = unit.formula(self.modules, *(trace.tensors[number] for number in inputs))
                except CannotFuseError:
                    return False
                if not all(agree(trace.tensors[n], tensor) for n, tensor in zip(outputs, expected, strict=True)):
                    return False
        return True
