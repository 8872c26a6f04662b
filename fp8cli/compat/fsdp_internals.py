"""Steps into FSDP2's all-gathers and reduce-scatters, for which torch has no public API. Covers torch 2.11 to 2.13."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor

from fp8cli.compat.fsdp import is_shard, local_shard


class FsdpUnit:
    """The parameters that FSDP2 gathers together, and whose gradients it reduces together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def needs_gather(self) -> bool:
        """Whether the unit is neither gathered nor being prefetched."""
        return not self._group.is_unsharded and self._group._all_gather_result is None

    @property
    def needs_reduction(self) -> bool:
        """Whether the unit took part in this backward pass, or has sums that HSDP has yet to all-reduce."""
        is_owed = self._group.all_reduce_grads and self._group._partial_reduce_output is not None
        return self._group.is_unsharded or is_owed or any(x.grad is not None for _, x in self.trained_parameters())

    def trained_parameters(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Return each trained shard with its gathered parameter, which exists from the first all-gather on."""
        states = (x for x in self._group.fsdp_params if x.sharded_param.requires_grad)
        return [(x.sharded_param, x._unsharded_param) for x in states if hasattr(x, "_unsharded_param")]

    def call_before_gather(self, hook: Callable[[], None]) -> None:
        self._call_before("unshard", hook)

    def call_before_reduction(self, hook: Callable[[], None]) -> None:
        self._call_before("post_backward", hook)

    def gather_now(self) -> None:
        """All-gather, and leave the unit gathered only if it was. FSDP2 refills the storage that autograd holds."""
        group = self._group
        with group.use_training_state(TrainingState.PRE_BACKWARD):
            group.wait_for_unshard()
            was_gathered = group.is_unsharded
            group._to_sharded()
            type(group).unshard(group)
            group.wait_for_unshard()
            if not was_gathered:
                group._to_sharded()

    def reduce_now(self) -> None:
        """Reduce-scatter the gradients so far, and keep the weights, which this rank may still need."""
        group = self._group
        group.reshard_after_backward = False
        with group.use_training_state(group._training_state):
            type(group).post_backward(group)
        group.reshard_after_backward = True

    def _call_before(self, name: str, hook: Callable[[], None]) -> None:
        def method(*args: Any, **kwargs: Any) -> None:
            hook()
            getattr(type(self._group), name)(self._group, *args, **kwargs)

        setattr(self._group, name, method)


class ShardWithHooks(torch.Tensor):
    """The base for a local shard with FSDP2's all-gather hooks. Any operation on one gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def _groups(model: nn.Module) -> list[Any]:
    groups = (x._get_fsdp_state()._fsdp_param_group for x in model.modules() if isinstance(x, FSDPModule))
    return [group for group in groups if group]


def sharded_units(model: nn.Module) -> list[FsdpUnit]:
    """Return the units that have parameters, the root first."""
    return [FsdpUnit(group) for group in _groups(model)]


def storage_keys(model: nn.Module) -> Callable[[torch.Tensor], int]:
    """Return a function that gives a shard and its gathered weight the same id, while FSDP2 frees and refills it."""
    states = {state.sharded_param: state for group in _groups(model) for state in group.fsdp_params}

    def key(weight: torch.Tensor) -> int:
        if is_shard(weight):
            weight = getattr(states[weight], "_unsharded_param", local_shard(weight))
        return weight.untyped_storage()._cdata

    return key


def finish_backward(model: Any) -> None:
    """Run FSDP2's end-of-backward callback, which it queues itself only if some unit's output got a gradient."""
    model._get_fsdp_state()._root_post_backward_final_callback()


def hide_fsdp_from(module: Any) -> None:
    """Make transformers treat the module as if FSDP did not manage it."""
    module._is_fsdp_managed_module = False


def set_local_shard(weight: Any, shard: torch.Tensor) -> None:
    weight._local_tensor = shard


def reset_gather_buffers(model: nn.Module) -> None:
    """Make FSDP2 look for all-gather hooks again. It fixes a parameter's buffers at its first all-gather."""
    for state in (state for group in _groups(model) for state in group.fsdp_params):
        state.all_gather_outputs = []
        vars(state).pop("_unsharded_param", None)
        state._init_extensions()


def sharded_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    """Wrap `local` as `parameter` is sharded, if it is. `DTensor.from_local` would move an offloaded one to the GPU."""
    return DTensor(local, parameter._spec, requires_grad=False) if is_shard(parameter) else local
