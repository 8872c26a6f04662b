"""Builds the JSON that `fp8 check --json` prints. The terminal and the HTML page are rendered from it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fp8cli.accuracy.compare import Comparison, Divergence, Reference
from fp8cli.accuracy.inputs import CheckInputs
from fp8cli.accuracy.layers import LayerErrors
from fp8cli.hardware.archs import dtype_name
from fp8cli.model.experts import weights_of
from fp8cli.plans.plan import LayerPlan, Plan
from fp8cli.plans.recipes import LinearGemms
from fp8cli.training.batching.batches import Batch

SCHEMA = 1
# A layer is flagged beyond any of these. Plain float8 rounding leaves about 28 dB.
MOST_KL, LEAST_SQNR_DB, MOST_UNDERFLOW = 0.05, 15.0, 0.5


def describe_check(inputs: CheckInputs, reference: Reference) -> dict[str, Any]:
    job = inputs.job
    target = job.request.target
    return {
        "schema": SCHEMA,
        "model": job.config.model,
        "task": job.config.task,
        "arch": target.arch.name,
        "card": target.card.name,
        "emulated": target.emulated,
        "device": target.gpu.name if target.gpu else "cpu",
        "dtype": dtype_name(inputs.model.dtype),
        "data": {"source": job.corpus.name, "seq_len": job.config.seq_len, **_counts(inputs.batches)},
        "loss": reference.loss,
    }


def describe_result(plan: Plan, comparison: Comparison, reference: Reference) -> dict[str, Any]:
    change = comparison.loss / reference.loss - 1 if reference.loss else math.nan
    return {
        "loss": _finite(comparison.loss),
        "loss_change": _finite(change),
        "kl": _finite(comparison.divergence.kl),
        "kl_error": _finite(comparison.divergence.error),
        "gradient_cosine": _finite(comparison.gradient_cosine),
        "coverage": plan.coverage,
        **describe_speed(plan),
    }


def describe_speed(plan: Plan) -> dict[str, float]:
    return {"predicted_speedup": plan.predicted_speedup, "predicted_float8_gain": plan.prediction.float8_gain}


def describe_layers(
    plan: Plan, tried: Mapping[str, LinearGemms], errors: Mapping[str, LayerErrors], comparison: Comparison
) -> list[dict[str, Any]]:
    """Describe each float8 layer that the data reached, worst first."""
    layers = [
        _describe_layer(layer, tried[layer.name], errors[layer.name], comparison)
        for layer in plan.float8_layers
        if errors[layer.name].is_reached
    ]
    return sorted(layers, key=lambda layer: (not layer["flagged"], -(layer["kl"] or 0)))


def describe_budget(plan: Plan, max_kl: float, held_out: Divergence, batches: Sequence[Batch]) -> dict[str, Any]:
    forwards = Counter(x.products.forward.scaling if x.products.forward else "bf16" for x in plan.float8_layers)
    return {
        "max_kl": max_kl,
        "recipe": plan.recipe,
        "forward": dict(forwards.most_common()),
        "held_out": {"kl": held_out.kl, "kl_error": held_out.error, **_counts(batches)},
    }


def _describe_layer(
    layer: LayerPlan, gemms: LinearGemms, errors: LayerErrors, comparison: Comparison
) -> dict[str, Any]:
    forward = errors.forward_error(gemms)
    underflow = {
        "input": forward and forward.input.share,
        "weight": forward and forward.weight.share,
        "gradient": errors.gradient_underflow(gemms),
    }
    reasons, cosine = [], comparison.cosines.get(weights_of(errors.module)[0])
    if forward and not (math.isfinite(forward.kl) and math.isfinite(forward.noise)):
        reasons.append("its output is not finite")
    elif forward:
        reasons += [f"alone it costs a KL of about {forward.kl:.2f}"] * (forward.kl > MOST_KL)
        reasons += [f"its output has only {forward.sqnr_db:.0f} dB"] * (forward.sqnr_db < LEAST_SQNR_DB)
    for name, share in underflow.items():
        # Nearly all of a head's gradient is the vanishing probability of unlikely tokens.
        if share and share > MOST_UNDERFLOW and (layer.kind, name) != ("head", "gradient"):
            reasons.append(f"{share:.0%} of its {name} is rounded to zero")
    return {
        "name": layer.name,
        "kind": layer.kind,
        "forward": gemms.forward and gemms.forward.scaling,
        "in_plan": gemms == layer.products,
        "kl": forward and _finite(forward.kl),
        "sqnr_db": forward and _finite(forward.sqnr_db),
        "underflow": underflow,
        "gradient_cosine": None if cosine is None else _finite(cosine),
        "flagged": bool(reasons),
        "reason": "; ".join(reasons) or None,
    }


def _counts(batches: Sequence[Batch]) -> dict[str, int]:
    return {
        "rows": sum(len(batch.input_ids) for batch in batches),
        "tokens": sum(batch.tokens for batch in batches),
        "labelled": sum(batch.labelled for batch in batches),
    }


def _finite(value: float) -> float | None:
    """Turn NaN and infinity into None, since JSON has neither."""
    return value if math.isfinite(value) else None
