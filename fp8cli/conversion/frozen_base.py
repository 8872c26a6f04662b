"""Implements `--lora-base fp8`: the frozen weights of the plan's float8 layers are kept only in float8."""

import logging

import torch
from torch import nn

from fp8cli.float8.frozen_linear import StoredLinear, store_together
from fp8cli.fusion.structure import parts_of
from fp8cli.model.layers import BLOCK_KINDS
from fp8cli.plans.plan import Plan

log = logging.getLogger(__name__)


def store_base(model: nn.Module, plan: Plan, device: torch.device) -> None:
    """Quantize weights onto `device` a few at a time, so it never holds the bf16 base. Skip head and experts."""
    dtypes = {
        model.get_submodule(layer.name): getattr(torch, layer.products.forward.dtypes[1])
        for layer in plan.float8_layers
        if layer.kind in BLOCK_KINDS and layer.products.forward
    }
    # A classifier's head is trained in full, and other modules read a tied weight, so both are skipped.
    parameter_ids = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    pending = {x: None for x in dtypes if not x.weight.requires_grad and parameter_ids.count(id(x.weight)) == 1}
    before = sum(layer.get_parameter("weight").nbytes for layer in pending)
    groups = [group for block in model.modules() if (parts := parts_of(block)) for group in parts.groups]
    for group in (*groups, *([layer] for layer in pending)):
        if all(layer in pending and dtypes[layer] == dtypes[group[0]] for layer in group):
            store_together(group, dtypes[group[0]], device)
            for layer in group:
                del pending[layer]
    after = sum(layer.weight.nbytes for layer in dtypes if isinstance(layer, StoredLinear))
    log.info("The base's linear layers are stored in float8: %.2f GB in place of %.2f.", after / 1e9, before / 1e9)
