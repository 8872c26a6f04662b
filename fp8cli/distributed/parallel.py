"""How a step's passes run on a model that is alone, or replicated by DDP. `sharded` has FSDP2.

Gradients are summed over the ranks, not averaged: each loss is divided by the whole step's labels already.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8cli.planning.plan import Plan

Forward = Callable[[], torch.Tensor]  # to a micro-batch's loss


class Alone:
    gathered_layers = 0  # in float8

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        self.model, self.accelerator = model, accelerator

    def place(self) -> None:
        """Puts the model on the device."""
        self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def rest(self) -> None:
        """After a forward pass that no backward pass followed."""

    def begin(self, plan: Plan) -> None:
        """After conversion."""

    def end(self) -> None:
        """Before the conversion is undone."""

    def run_pass(self, forward: Forward, is_first: bool, is_last: bool) -> torch.Tensor:
        loss = forward()
        self.accelerator.backward(loss)
        return loss.detach()

    def weight_key(self, weight: torch.Tensor) -> int:
        """The same for a parameter and for what its layer computes with."""
        return weight.data_ptr()


class _Forwarding(nn.Module):
    """DDP finds the parameters in use from what `forward` returns, and the fused loss is not in the model's output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: Forward) -> torch.Tensor:
        return forward()


class Replicated(Alone):
    """Wrapped here: accelerate may leave a single rank unwrapped, and takes the local rank for the GPU's index."""

    ddp: Any = None

    def begin(self, plan: Plan) -> None:
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()  # as the optimizer will, once DDP has noted the strides
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch is renaming an option
            self.ddp = DistributedDataParallel(
                _Forwarding(self.model),
                find_unused_parameters=True,  # such as a vision tower that is given only text
                gradient_as_bucket_view=True,
                broadcast_buffers=False,
            )
        self.ddp.register_comm_hook(None, _summed)

    def run_pass(self, forward: Forward, is_first: bool, is_last: bool) -> torch.Tensor:
        # Blocks are compiled one by one, so the compiler need not cut them up for DDP's sake.
        with (
            contextlib.nullcontext() if is_last else self.ddp.no_sync(),
            torch._dynamo.config.patch(optimize_ddp=False),
        ):
            return super().run_pass(lambda: self.ddp(forward), is_first, is_last)


def _summed(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])
