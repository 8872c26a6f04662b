"""Proves that a training step followed the plan, so that no run reports float8 that it did not use."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from fp8cli.errors import Fp8Error, first_and_count
from fp8cli.model.experts import weights_of
from fp8cli.plans.plan import Plan


def prove_float8_ran(
    model: nn.Module,
    plan: Plan,
    seen: set[int],
    key: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr,
    all_gather: Callable[[set[str]], list[set[str]]] = lambda names: [names],
) -> int:
    """Return how many planned layers ran a float8 GEMM, and raise if the model bypassed one or none ran.

    `seen` comes from `observe_float8` over a forward and backward pass. A layer may go unreached (a vision tower given
    only text, which has no gradient), or be reached only on another rank (an expert).
    """
    weights = {name: first for name, (first, *_) in _planned_weights(model, plan).items()}
    ran_here = {name for name, weight in weights.items() if key(weight) in seen}
    ran = ran_here.union(*all_gather(ran_here))
    if bypassed := [name for name, weight in weights.items() if name not in ran and weight.grad is not None]:
        raise Fp8Error(
            f"{first_and_count(bypassed)} trained without float8, against the plan: the model uses the weight without "
            f"calling the layer. Leave such layers out, as with --exclude '{bypassed[0]}'."
        )
    is_converted = any(hasattr(model.get_submodule(name), "float8") for name in weights)
    if weights and not (ran_here or (ran and is_converted)):
        raise Fp8Error(
            f"None of the {len(weights)} planned layers ran in float8: this input does not reach them. "
            "Change --include and --exclude, or use --recipe bf16."
        )
    return len(ran)


def prove_optimized(model: nn.Module, plan: Plan, optimized: Iterable[torch.Tensor]) -> None:
    """Raise if a trainable weight of a planned layer is not among the `optimized` parameters."""
    known = {id(parameter) for parameter in optimized}
    weights = _planned_weights(model, plan).items()
    if missing := [name for name, group in weights if any(x.requires_grad and id(x) not in known for x in group)]:
        raise Fp8Error(
            f"The optimizer does not hold the weight of {first_and_count(missing)}, which would never change. "
            "Build the optimizer after anything that replaces parameters."
        )


def _planned_weights(model: nn.Module, plan: Plan) -> dict[str, list[nn.Parameter]]:
    return {layer.name: weights_of(model.get_submodule(layer.name)) for layer in plan.float8_layers}
