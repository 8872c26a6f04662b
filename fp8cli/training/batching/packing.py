"""Probes the model for a way in which several samples can share a row without attending to each other."""

import contextlib
import enum
import inspect
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedModel

from fp8cli.attention.backends import masked_sdpa_kernels
from fp8cli.attention.linear import use_packed_functions
from fp8cli.attention.packed import PACKED_ATTENTION, packed_attention
from fp8cli.attention.support import (
    attention_layers,
    has_attention_softcap,
    sliding_windows,
    why_not_at_length,
    why_not_varlen,
)
from fp8cli.compat.compiler import mark_dynamic
from fp8cli.compat.hf_models import attention_implementation
from fp8cli.data.examples import Sample
from fp8cli.errors import Fp8Error, first_line
from fp8cli.training.batching.batches import Batch, make_batch

log = logging.getLogger(__name__)

_FIRST, _SECOND = Sample("", np.arange(3, 8)), Sample("", np.arange(8, 15))
_RECORDING_ATTENTION = "fp8cli_recording"
# A CPU tries a row of full length only if that takes about a second, or if the config names a length that it passes.
_QUICK_PARAMETER_TOKENS = 1e10
_LENGTH_SETTING = re.compile("window|chunk|position|floor|threshold|seq_len|span")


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


class _Alone(NamedTuple):
    """The logits [S, V] of the second sample in a row of its own, and how far rounding may move them."""

    logits: torch.Tensor
    tolerance: torch.Tensor

    def agrees(self, logits: torch.Tensor) -> bool:
        return bool((logits[-len(self.logits) :] - self.logits).norm() <= self.tolerance)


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


def keep_attention_softcap(model: PreTrainedModel) -> None:
    """Switch a model that caps its attention scores to eager attention, as SDPA would drop the cap in silence."""
    if has_attention_softcap(model) and attention_implementation(model.config) == "sdpa":
        model.set_attn_implementation("eager")


def set_up_packing(
    model: PreTrainedModel, seq_len: int, device: torch.device | None = None, resumed: Packing | None = None
) -> Packing:
    """Set the model to the fastest packing that works. Call this before conversion, as scales couple all tokens.

    A run that began with the packing `resumed` must keep its rows, so it packs if and only if it did.
    """
    model.eval()
    device = device or model.device  # With offloading, the weights are on another device.
    keep_attention_softcap(model)
    use_packed_functions(model)
    with explaining_causal_failure(model):
        logits, influence = _trace(model, Packing.NONE, probe_batch(device), position=3)
    if influence[4:].max() > 0.1 * influence[:3].max():
        raise Fp8Error(
            f"{type(model).__name__} sees later tokens, so it is no causal language model. "
            "Train it in your own loop with fp8cli.convert."
        )
    if not logits.isfinite().all():
        return Packing.MASK  # Nothing can be compared. The first step will stop the run and name the layer.
    alone = _Alone(logits, _tolerance(model, logits))
    if _use_packed_attention(model, seq_len, alone):
        packing = Packing.CU_SEQLENS
    else:
        packing = Packing.MASK if _isolates(model, Packing.MASK, alone) else Packing.NONE
    if Packing.NONE in (packing, resumed):
        return Packing.NONE
    reason = why_not_at_length(model, seq_len) or _why_differs_at_length(model, packing, seq_len, alone)
    if reason and resumed:
        log.warning("This run goes on packing samples, as it began, but a new one would not: %s.", reason)
    elif reason:
        log.info("Samples are not packed: %s.", reason)
        return Packing.NONE
    return packing


def _tolerance(model: PreTrainedModel, logits: torch.Tensor) -> torch.Tensor:
    """Return how far another kernel may move the logits: a few percent in bf16, more if the model amplifies noise."""
    if model.dtype == torch.float32:
        return 1e-3 * logits.norm()

    def perturb(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
        return (output * (1 + noise * torch.finfo(output.dtype).eps / 2)).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(perturb), torch.no_grad():
        perturbed = model(**Packing.NONE.model_inputs(probe_batch(logits.device))).logits[0]
    return torch.maximum(0.1 * logits.norm(), 3 * (perturbed - logits).norm())


def _use_packed_attention(model: PreTrainedModel, seq_len: int, alone: _Alone) -> bool:
    """Switch to our attention, if the model then gives its own results and tells it of each window."""
    if why_not_varlen(model):
        return False
    own, windows = attention_implementation(model.config), set()

    def recording(*args: Any, **kwargs: Any) -> Any:
        windows.add(kwargs.get("sliding_window"))
        return packed_attention(*args, **kwargs)

    AttentionInterface.register(_RECORDING_ATTENTION, recording)
    model.set_attn_implementation(_RECORDING_ATTENTION)
    # Some models put a window only into their mask, which our attention is not given.
    works = _isolates(model, Packing.CU_SEQLENS, alone) and bool(windows)
    works = works and {window for window in sliding_windows(model) if window and window < seq_len} <= windows
    model.set_attn_implementation(PACKED_ATTENTION if works else own or "sdpa")
    return works


def _isolates(model: PreTrainedModel, packing: Packing, alone: _Alone) -> bool:
    """Return whether a sample that follows another gets the logits it had alone, and sends that one no gradient."""
    start, batch = len(_FIRST.tokens), make_batch([[_FIRST, _SECOND]], True).to(alone.logits.device)
    try:
        logits, influence = _trace(model, packing, batch, start + 3)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.debug("Packing by %s fails: %s", packing.value, first_line(error))
        return False
    # Linear attention sums its decays' gradients over a chunk of tokens, where they cancel only up to rounding.
    is_hybrid = any(layer.is_linear for layer in attention_layers(model))
    rounding = is_hybrid * (1e-6 if model.dtype == torch.float32 else 5e-3) * influence.max()
    return alone.agrees(logits) and bool(influence[:start].max() <= rounding) and not influence[start + 4 :].any()


def _why_differs_at_length(model: PreTrainedModel, packing: Packing, seq_len: int, alone: _Alone) -> str | None:
    """Try the second sample at the end of a full row, after one long sample."""
    count, device = len(_SECOND.tokens), alone.logits.device
    if seq_len <= count + len(_FIRST.tokens):
        return None
    if device.type == "cpu" and model.num_parameters() * seq_len > _QUICK_PARAMETER_TOKENS:
        settings = vars(model.config.get_text_config()).items()
        if not any(_LENGTH_SETTING.search(name) and type(x) is int and count < x < seq_len for name, x in settings):
            return None
    batch = make_batch([[Sample("", np.resize(_FIRST.tokens, seq_len - count)), _SECOND]], True).to(device)
    forward = getattr(model, "get_base_model", lambda: model)().forward  # peft's own takes any keyword.
    last_only = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(forward).parameters else {}
    with torch.no_grad(), explaining_causal_failure(model):
        logits = model(**packing.model_inputs(batch), **last_only).logits[0]
    return None if alone.agrees(logits) else f"a sample's logits change at the end of a row of {seq_len} tokens"


def _trace(model: PreTrainedModel, packing: Packing, batch: Batch, position: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one row's logits [S, V], and the norm [S] of each embedding's gradient from the logits at `position`."""
    embedded = []

    def capture(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(capture), masked_sdpa_kernels(batch.input_ids.device):
        logits = model(**packing.model_inputs(batch)).logits[0].float()
    (gradient,) = torch.autograd.grad(logits[position].logsumexp(0), embedded[0])
    return logits.detach(), gradient.float().reshape(len(logits), -1).norm(dim=1)
