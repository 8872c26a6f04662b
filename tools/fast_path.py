"""The sweep's check of fused units and packing, on a small copy of one causal model."""

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import fp8cli
from fp8cli.data.examples import Sample
from fp8cli.errors import Fp8Error
from fp8cli.fusion import block
from fp8cli.training.batching.batches import make_batch
from fp8cli.training.batching.packing import Packing, set_up_packing
from fp8cli.training.step.loss import CausalLoss

SAMPLES = [Sample("", np.arange(length) * 7 % 89 + 10) for length in (19, 5, 23)]
MOST_PACKED_ERROR = 1e-3  # in float32, for the logits of packed samples against those of each alone


def features_of(plan: fp8cli.Plan) -> list[str]:
    """What `fp8 inspect` promises for a model."""
    prediction = plan.prediction
    features = {"any unit": prediction.fused_blocks, "CUDA graph": prediction.uses_cuda_graph}
    return [*prediction.fused_units, *(name for name, is_used in features.items() if is_used)]


@torch.no_grad()
def _logits_alone(model: Any) -> torch.Tensor:
    return torch.cat([model(input_ids=torch.tensor(x.tokens)[None], use_cache=False).logits[0, :-1] for x in SAMPLES])


def check_packing(original: Any) -> list[str]:
    """Return how the model packs and whether its loss is fused. Raise if that changes a result, or breaks a promise."""
    with torch.no_grad():  # A recurrent layer keeps its last state, which cannot be copied while it has a gradient.
        original(input_ids=torch.tensor(SAMPLES[0].tokens)[None], use_cache=False)
    model = copy.deepcopy(original).float()
    is_promised = fp8cli.plan(model).prediction.packing.is_used
    try:
        packing = set_up_packing(model, 48)
        loss = CausalLoss(model, packing)
    except Fp8Error:  # It is no causal model, and fp8 train says so.
        return []
    if is_promised and packing is not Packing.CU_SEQLENS:
        raise ValueError(f"the plan promises variable-length attention, and the run packs by '{packing.value}'")
    model.eval()
    own = copy.deepcopy(original).float().eval()
    own.set_attn_implementation("eager" if packing is Packing.CU_SEQLENS else own.config._attn_implementation)
    expected = _logits_alone(own)
    batch = make_batch([[x] for x in SAMPLES], False) if packing is Packing.NONE else make_batch([SAMPLES], True)
    with torch.no_grad():
        logits, targets, _ = loss.predict(batch)
        if packing is not Packing.NONE and not (logits - expected).norm() <= MOST_PACKED_ERROR * expected.norm():
            raise ValueError(f"packing by '{packing.value}' changes its logits")
        exact = F.cross_entropy(logits, targets, reduction="sum")
        if loss.is_fused and not loss.auxiliary_weight and not torch.isclose(loss(batch), exact, rtol=1e-4):
            raise ValueError("the fused loss differs from its own")
    return [f"packing by {packing.value}"] * (packing is not Packing.NONE) + ["fused loss"] * loss.is_fused


def fused_gradient(model: Any, gradient_of: Any) -> torch.Tensor | None:
    """Return the gradient with fused units, or None without any. Raise if a planned block or unit falls back."""
    plan = fp8cli.convert(model, arch="sm90", emulate=True, layers="all", fuse=True)
    block._say_once.cache_clear()
    gradient = gradient_of(model)
    if block._say_once.cache_info().currsize:
        raise ValueError("a block or unit fell back to the model's own code")
    if (ran := sum(getattr(module, "ran_fused", False) for module in model.modules())) != plan.prediction.fused_blocks:
        raise ValueError(f"{ran} blocks ran fused, of {plan.prediction.fused_blocks} planned")
    return gradient if ran else None
