"""Probes the model for a way in which several samples can share a row without attending to each other."""

import contextlib
import enum
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from fp8cli.compat.compiler import mark_dynamic
from fp8cli.compat.hf_models import attention_implementation
from fp8cli.data.examples import Sample
from fp8cli.errors import Fp8Error, first_line
from fp8cli.training.batching.attention import PACKED_ATTENTION, can_use_packed_attention
from fp8cli.training.batching.batches import Batch, make_batch

log = logging.getLogger(__name__)

_FIRST, _SECOND = Sample("", np.arange(3, 8)), Sample("", np.arange(8, 15))


class Packing(enum.Enum):
    """How the samples in a row are kept apart. The values appear in run.json."""

    CU_SEQLENS = "boundaries"  # Our variable-length attention is told where samples start.
    MASK = "mask"  # The model builds a dense mask from the position ids.
    NONE = "none"  # Each row holds one sample, as recurrent layers need.

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.cu_seqlens is not None:
            inputs["position_ids"] = batch.position_ids
            if self is Packing.CU_SEQLENS:
                mark_dynamic(batch.cu_seqlens, 0)  # The number of samples varies between batches.
                inputs["cu_seq_lens_q"] = batch.cu_seqlens
        return inputs


def probe_batch(device: torch.device) -> Batch:
    """Return a batch of one short sample."""
    return make_batch([[_SECOND]], packed=False).to(device)


@contextlib.contextmanager
def explaining_causal_failure(model: PreTrainedModel) -> Iterator[None]:
    """Turn a failure of the model's forward pass into an error that says it is no causal language model."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Fp8Error(
            f"{type(model).__name__} does not run as a causal language model ({first_line(error)}). "
            "Train it in your own loop with fp8cli.convert."
        ) from error


def set_up_packing(model: PreTrainedModel, seq_len: int, device: torch.device | None = None) -> Packing:
    """Set the model to the fastest packing that works. Call this before conversion, as scales couple all tokens."""
    model.eval()
    device = device or model.device  # With offloading, the weights are on another device.
    with explaining_causal_failure(model):
        alone, influence = _trace(model, Packing.NONE, probe_batch(device), position=3)
    if influence[4:].max() > 0.1 * influence[:3].max():
        raise Fp8Error(
            f"{type(model).__name__} sees later tokens, so it is no causal language model. "
            "Train it in your own loop with fp8cli.convert."
        )
    if not alone.isfinite().all():
        return Packing.MASK  # Nothing can be compared. The first step will stop the run and name the layer.
    if can_use_packed_attention(model, seq_len):
        model.set_attn_implementation(PACKED_ATTENTION)
        if attention_implementation(model.config) == PACKED_ATTENTION and _isolates(model, Packing.CU_SEQLENS, alone):
            return Packing.CU_SEQLENS
        model.set_attn_implementation("sdpa")
    return Packing.MASK if _isolates(model, Packing.MASK, alone) else Packing.NONE


def _isolates(model: PreTrainedModel, packing: Packing, alone: torch.Tensor) -> bool:
    """Return whether a sample that follows another gets the logits it had alone, and sends that one no gradient."""
    start = len(_FIRST.tokens)
    try:
        logits, influence = _trace(model, packing, make_batch([[_FIRST, _SECOND]], True).to(alone.device), start + 3)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.debug("Packing by %s fails: %s", packing.value, first_line(error))
        return False
    # In bf16, another attention kernel alone moves the logits by a few percent.
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    agrees = (logits[start:] - alone).norm() <= tolerance * alone.norm()
    return bool(agrees and not influence[:start].any() and not influence[start + 4 :].any())


def _trace(model: PreTrainedModel, packing: Packing, batch: Batch, position: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one row's logits [S, V], and the norm [S] of each embedding's gradient from the logits at `position`."""
    embedded = []

    def capture(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(capture):
        logits = model(**packing.model_inputs(batch)).logits[0].float()
    (gradient,) = torch.autograd.grad(logits[position].logsumexp(0), embedded[0])
    return logits.detach(), gradient.float().reshape(len(logits), -1).norm(dim=1)
