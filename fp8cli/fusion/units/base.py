"""The interface of a fused unit."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch

from fp8cli.fusion.graph import Graph
from fp8cli.fusion.projection import UnitCall
from fp8cli.fusion.structure import LinearInfo, Modules, NormInfo
from fp8cli.fusion.tracing import Op
from fp8cli.kernels.fused.normalizing import apply_norm

Kernel = Callable[..., Sequence[torch.Tensor]]  # from a unit's inputs to its outputs


class Training(NamedTuple):
    """The facts about a run that change a unit's cost."""

    trains_weights: bool
    lora_rank: int  # 0 without adapters
    reads_twice: bool  # One scale for a whole input takes a pass to measure it.
    recomputes_mlp: bool


class Cost(NamedTuple):
    """A unit's work besides its GEMMs and the casts of its weights, in bytes for each token."""

    forward: float  # read and written
    backward: float
    saved: float  # held from the forward pass to the backward
    transient: float  # held during the backward pass, besides
    launches: int  # the number of kernels


@dataclass(frozen=True)
class Unit(abc.ABC):
    """A part of a block. It holds only names and numbers, so that all blocks of one kind share it."""

    label: ClassVar[str]  # its name in reports
    norm: NormInfo | None  # the norm that the unit computes, if any

    @classmethod
    @abc.abstractmethod
    def find(cls, graph: Graph) -> None:
        """Propose this unit to `graph.claim`, wherever it may apply."""

    @property
    def gemms(self) -> Sequence[Sequence[LinearInfo]]:
        """The linears of each of the unit's GEMMs. They share one scale."""
        return ()

    @property
    def parts(self) -> list[LinearInfo | NormInfo]:
        """The modules that the unit stands in for."""
        return [*filter(None, [self.norm]), *(linear for group in self.gemms for linear in group)]

    @abc.abstractmethod
    def formula(self, modules: Modules, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Compute the outputs in plain torch, with the strides that the kernels give them."""

    @abc.abstractmethod
    def bind(self, call: UnitCall, modules: Modules) -> Kernel:
        """Collect the weights for one call. Both this and the kernel may raise CannotFuseError."""

    @abc.abstractmethod
    def cost(self, training: Training) -> Cost: ...

    def can_be_exact(self, ops: Sequence[Op]) -> bool:
        """Return whether the unit can give the very bits that these ops of the model do, as --forward bf16 needs."""
        return False

    def for_readers(self, is_read_by_model: tuple[bool, ...]) -> Self:
        """Return the unit adapted to which of its outputs the model's own code reads, and not only other units."""
        return self

    def normed(self, modules: Modules, x: torch.Tensor) -> torch.Tensor:
        """Apply the unit's norm, for its formula."""
        return x if self.norm is None else apply_norm(x, self.norm.of(modules)).to(x.dtype)
