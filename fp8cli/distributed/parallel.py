"""Runs a micro-batch's passes on one device, or under DDP. `sharded` does the same under FSDP2.

Gradients are summed over the ranks, not averaged: each loss is divided by the whole step's labels already.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8cli.compat.compiler import without_ddp_graph_splitting
from fp8cli.compat.torch_ops import foreach_copy_
from fp8cli.conversion.apply import scaling_histories
from fp8cli.distributed.ranks import Ranks
from fp8cli.distributed.unused import UsedParameters
from fp8cli.plans.parallel import ParallelConfig
from fp8cli.plans.plan import Plan

Forward = Callable[[], torch.Tensor]  # This returns a micro-batch's loss.


class SingleDevice:
    """A model on one device. The subclasses for DDP and FSDP2 have the same methods."""

    gathered_layers = 0  # the layers whose weights are all-gathered in float8

    def __init__(self, model: nn.Module, accelerator: Accelerator, ranks: Ranks, config: ParallelConfig) -> None:
        self.model, self.accelerator, self.ranks, self.config = model, accelerator, ranks, config
        self.device: torch.device = accelerator.device

    def place(self) -> None:
        """Put the model on the device."""
        for parameter, dtype in cast_in_forward(self.model).items():
            parameter.data = parameter.data.to(dtype)
        self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def reshard(self) -> None:
        """Free the weights that a forward pass without a backward pass left gathered."""

    def begin(self, plan: Plan) -> None:
        """Prepare for training, once the model is converted."""

    def end(self) -> None:
        """Undo `begin`, before the conversion is undone."""

    @contextlib.contextmanager
    def in_high_precision(self) -> Iterator[None]:
        """Gather no weight in float8 for a while."""
        yield

    def run_pass(self, forward: Forward, is_first: bool, is_last: bool, is_filler: bool) -> torch.Tensor:
        loss = forward()
        if loss.requires_grad:  # Under LoRA, a micro-batch may reach no adapter.
            self.accelerator.backward(loss)
        return loss.detach()

    def weight_key(self, weight: torch.Tensor) -> int:
        """Return an id that a parameter shares with the tensor that its layer computes with."""
        return weight.data_ptr()


class MultiRank(SingleDevice):
    """The base of DDP and FSDP2. After each step, the ranks agree on the used parameters and the amax histories."""

    used: UsedParameters

    def begin(self, plan: Plan) -> None:
        self._histories = list(scaling_histories(self.model).values()) if self.ranks.size > 1 else []

    def run_pass(self, forward: Forward, is_first: bool, is_last: bool, is_filler: bool) -> torch.Tensor:
        if is_first and self._histories:
            self._histories_before = torch.stack(self._histories)
        self.used.is_filler = is_filler
        loss = self._forward_backward(forward, is_first, is_last)
        if is_last:
            self._end_step()
        return loss.detach()

    def _forward_backward(self, forward: Forward, is_first: bool, is_last: bool) -> torch.Tensor:
        raise NotImplementedError

    def _end_step(self) -> None:
        self.used.reconcile()
        if self._histories:
            shared = largest_histories(torch.stack(self._histories), self._histories_before)
            foreach_copy_(self._histories, shared.unbind())


def largest_histories(own: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Return delayed scaling's amax histories [layers, 3, length], as the largest of the ranks that ran each layer.

    A rank that did not run a layer still has its history from `before` the step, which would keep an old amax alive.
    """
    largest = own.masked_fill((own == before).all(dim=(1, 2), keepdim=True), -1.0)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return torch.where(largest < 0, before, largest)


class _Forwarding(nn.Module):
    """Returns the loss from `forward`, where DDP looks for used parameters. The model's output lacks the fused loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: Forward) -> torch.Tensor:
        return forward()


class DdpModel(MultiRank):
    """A model under DDP. accelerate's wrapping may skip a single rank, and takes the local rank for the GPU's index."""

    ddp: Any = None

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        self.used = UsedParameters(self.model.parameters(), self.ranks)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()  # The optimizer would do this after DDP noted the strides.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch is renaming an option.
            self.ddp = DistributedDataParallel(
                _Forwarding(self.model),
                find_unused_parameters=True,  # A vision tower is unused on text, for example.
                gradient_as_bucket_view=True,
                broadcast_buffers=False,
            )
        self.ddp.register_comm_hook(None, _summed)

    def _forward_backward(self, forward: Forward, is_first: bool, is_last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if is_last else self.ddp.no_sync(), without_ddp_graph_splitting():
            loss = self.ddp(lambda: self._in_graph(forward()))
            self.accelerator.backward(loss)
        return loss

    def _in_graph(self, loss: torch.Tensor) -> torch.Tensor:
        """Attach a loss that reaches no trained parameter to one, since DDP all-reduces only in a backward pass."""
        if loss.requires_grad:
            return loss
        self.used.is_filler = True
        return loss + next(p for p in self.model.parameters() if p.requires_grad).flatten()[:0].sum()


def _summed(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


def cast_in_forward(model: nn.Module) -> dict[nn.Parameter, torch.dtype]:
    """Return the parameters that the model casts in its own `forward`, each with the dtype that it will get.

    Switch Transformers casts its routers to float32. DDP, FSDP2 and a checkpoint's moments each fix a parameter's dtype
    before the first pass, so the cast must come earlier. Only modules with a `dtype` attribute are tried.
    """
    casts: dict[nn.Parameter, torch.dtype] = {}
    for module in model.modules():
        dtype = vars(module).get("dtype")
        if isinstance(dtype, torch.dtype) and any(parameter.dtype != dtype for parameter in module.parameters()):
            casts |= _tried_on_meta(module)
    return casts


def _tried_on_meta(module: nn.Module) -> dict[nn.Parameter, torch.dtype]:
    parameters = list(module.parameters())
    memo = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), requires_grad=False) for p in parameters}
    copied = module
    # A router reads its choices back, which fails on the meta device, but only after the cast.
    with contextlib.suppress(Exception):
        copied = copy.deepcopy(module, memo)
        copied(parameters[0].new_empty((1, 1, parameters[0].shape[-1]), device="meta"))
    pairs = zip(parameters, copied.parameters(), strict=False)
    return {before: after.dtype for before, after in pairs if after.dtype != before.dtype}
