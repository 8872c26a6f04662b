"""The fused block: a mixin for a block's class, which runs that class's forward with the block's units in place."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from fp8cli.compat.compiler import allows_graph_breaks
from fp8cli.compat.fsdp import set_unwrapped_class, unwrapped_class
from fp8cli.float8.observers import notify_observers, notify_of_block
from fp8cli.float8.operands import require_arch
from fp8cli.float8.spec import Spec, is_decoding, is_emulated
from fp8cli.fusion.gathering import CannotFuseError, require, require_fusable
from fp8cli.fusion.program import Program, run_program
from fp8cli.fusion.projection import UnitCall, kernels
from fp8cli.fusion.structure import Modules, base_linear
from fp8cli.fusion.units.base import Kernel
from fp8cli.kernels.dispatch import uses_triton

log = logging.getLogger(__name__)


class Fusion(NamedTuple):
    """The settings of one fused block. Pickles rebuild it by position, so the fields must keep their order."""

    spec: Spec
    program: Any  # a Program, except in the pickles of earlier releases
    recomputes_mlp: bool
    classes: Any  # the classes of the submodules other than linears, by name, when the block was fused
    mlp_tile: int | None = None  # See `UnitCall`.


class FusedBlock(nn.Module):
    """The base class of every fused block. It is never constructed: `fuse_block` sets `__class__` on a block."""

    plain_class: ClassVar[type[nn.Module]]
    float8_fusion: Fusion
    ran_fused = False

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, FusedBlock):  # The block was reverted, but a wrapper still holds this method.
            return type(self).forward(self, hidden_states, *args, **kwargs)
        result = self._run_fused(hidden_states, args, kwargs) if self._may_fuse(hidden_states) else None
        return super().forward(hidden_states, *args, **kwargs) if result is None else result

    def _may_fuse(self, x: torch.Tensor) -> bool:
        spec = Spec(*self.float8_fusion.spec)  # A pickle may lack the last fields.
        if spec.forward is None:  # The units fuse only the backward pass, and cannot round as compiled code does.
            return torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if torch.compiler.is_compiling() and not allows_graph_breaks():
            return False
        return not (spec.decodes_in_bf16 and is_decoding(x))

    # The units are faster than the compiler's kernels, so a compiled script runs the whole block outside its graphs.
    @torch.compiler.disable
    def _run_fused(self, x: torch.Tensor, args: Any, kwargs: Any) -> Any:
        """Return the block's result, or None if this call must run unfused."""
        if (bound := self._bind_units(x)) is None:
            return None
        vars(self)["ran_fused"] = True
        notify_of_block(self, None)
        forward = functools.partial(super().forward, x, *args, **kwargs)
        warn = functools.partial(self._warn, "runs partly unfused")
        with torch.cuda.device_of(x):
            return run_program(self.float8_fusion.program, bound[0], bound[1], forward, x, warn)

    def _warn(self, what: str, reason: str) -> None:
        notify_of_block(self, reason)
        _say_once(type(self).__name__, what, reason)

    def _bind_units(self, x: torch.Tensor) -> tuple[Sequence[Kernel], Modules] | None:
        """Return each unit's kernel for a call on x [B, S, H], and the modules, or None if it must run unfused."""
        if not x.numel() or x.is_meta:
            return None
        spec, program, recomputes_mlp, classes, mlp_tile = Fusion(*self.float8_fusion)  # A pickle may lack the last.
        try:
            require(isinstance(program, Program), "an earlier release fused it. Convert the model again")
            modules = require_fusable(self, program.names)
            require(_classes(modules) == classes, "its modules have been replaced")
            call = unit_call(spec, x, recomputes_mlp, mlp_tile)
            bound = [unit.bind(call, modules) for unit in program.units]
        except CannotFuseError as reason:
            self._warn("runs its float8 layers one by one", str(reason))
            return None
        for weight in () if call.is_exact else call.observed:  # An exact unit reports them in its backward pass.
            notify_observers(weight, x)
        return bound, modules

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_block, (self.plain_class,), self.__getstate__()


def unit_call(spec: Spec, x: torch.Tensor, recomputes_mlp: bool = False, mlp_tile: int | None = None) -> UnitCall:
    """Describe a call on the input x [B, S, H], or raise CannotFuseError."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    require({dtype, x.dtype} <= {torch.bfloat16, torch.float32}, "it runs in neither bfloat16 nor float32")
    require(x.ndim == 3 and type(x) is torch.Tensor, "its input is unusual")
    emulated = is_emulated(x, spec)
    if not emulated:
        require_arch(x, spec.arch)
    chosen = kernels(uses_triton(x) and not emulated)
    return UnitCall(spec, chosen, dtype, recomputes_mlp, mlp_tile, torch.is_grad_enabled(), x.new_empty(0), [], {})


@functools.cache
def _fused_class(cls: type) -> type:
    # Keep the class's name, because frameworks find blocks by it.
    return type(cls.__name__, (FusedBlock, cls), {"plain_class": cls, "__module__": __name__})


def _new_block(cls: type) -> Any:
    return object.__new__(_fused_class(cls))


def fuse_block(block: nn.Module, spec: Spec, program: Program, recomputes_mlp: bool) -> None:
    classes = _classes(require_fusable(block, program.names))
    vars(block)["float8_fusion"] = Fusion(spec, program, recomputes_mlp, classes)
    set_unwrapped_class(block, _fused_class(unwrapped_class(block)))


def unfuse_block(block: FusedBlock) -> None:
    del block.float8_fusion
    vars(block).pop("ran_fused", None)
    set_unwrapped_class(block, block.plain_class)


@functools.cache
def _say_once(name: str, what: str, reason: str) -> None:
    log.warning("A %s %s, which is slower than fused: %s.", name, what, reason)


def _classes(modules: Modules) -> dict[str, type]:
    return {name: type(module) for name, module in modules.items() if base_linear(module) is None}
