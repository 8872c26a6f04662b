"""Computes a batch's loss. A causal model's is fused with the head, if that gives the model's own loss."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.modules import trained_copy
from fp8cli.errors import Fp8Error
from fp8cli.float8.head_loss import can_fuse, head_loss
from fp8cli.kernels.loss.cross_entropy import IGNORED, UNCHANGED, LogitTransform
from fp8cli.model.layers import head_of
from fp8cli.model.token_rows import token_rows_of
from fp8cli.training.batching.batches import Batch
from fp8cli.training.batching.packing import (
    Packing,
    explaining_causal_failure,
    keep_attention_softcap,
    probe_batch,
    set_up_packing,
)

log = logging.getLogger(__name__)

# Planted among the head's outputs: a softcap leaves the first one as it is, and turns the second into the cap itself.
_TINY_AND_HUGE = (2.0**-20, 2.0**20)


def next_tokens(labels: torch.Tensor) -> torch.Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _count_labels(batch: Batch) -> torch.Tensor:
    """Count on the device. In a CUDA graph, `batch.labelled` is only an upper bound."""
    return (batch.labels != IGNORED).sum()


class LabelledLogits(NamedTuple):
    """The logits of a batch's N labelled tokens."""

    logits: torch.Tensor  # [N, V]
    targets: torch.Tensor  # [N]
    rows: torch.Tensor  # [N], each token's row in the batch


def _labelled(logits: torch.Tensor, targets: torch.Tensor) -> LabelledLogits:
    rows, positions = (targets != IGNORED).nonzero(as_tuple=True)
    return LabelledLogits(logits[rows, positions], targets[rows, positions], rows)


class Loss:
    """The model's own loss on padded rows. Calling it returns the sum over the batch's labels."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.packing = model, Packing.NONE
        self.head: Any = trained_copy(head_of(model))
        self.why_not_fused: str | None = None
        self.tile: int | None = None  # A fused loss takes its gradients for this many tokens at a time.
        model.train()  # Some models add auxiliary losses only in training mode.

    @property
    def is_fused(self) -> bool:
        return False

    def __call__(self, batch: Batch) -> torch.Tensor:
        # These models compute their loss in the logits' dtype, and bf16 has only three digits.
        with contextlib.ExitStack() as hooks:
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_hook(lambda _module, _inputs, logits: logits.float()))
            return self.model(**self._inputs(batch), labels=batch.labels).loss.float() * batch.labelled

    def measures(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return the measures that evaluation reports, each summed over the batch's labels."""
        return {"loss": self(batch)}

    def predict(self, batch: Batch) -> LabelledLogits:
        # A sequence-to-sequence model makes its decoder's input from the labels.
        return _labelled(self.model(**self._inputs(batch), labels=batch.labels).logits, batch.labels)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        if batch.token_type_ids is not None:
            inputs["token_type_ids"] = batch.token_type_ids
        if "use_cache" in inspect.signature(self.model.forward).parameters:
            inputs["use_cache"] = False
        return inputs


class ClassificationLoss(Loss):
    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.measures(batch)["loss"]

    def measures(self, batch: Batch) -> dict[str, torch.Tensor]:
        logits, classes = self.model(**self._inputs(batch)).logits.float(), batch.labels[:, 0]
        loss = F.cross_entropy(logits, classes, ignore_index=IGNORED, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == classes).sum()}

    def predict(self, batch: Batch) -> LabelledLogits:
        return _labelled(self.model(**self._inputs(batch)).logits[:, None], batch.labels)


class CausalLoss(Loss):
    """Next-token cross-entropy plus the routers' auxiliary loss, fused with the head where `_probe` finds it safe."""

    def __init__(self, model: PreTrainedModel, packing: Packing, device: torch.device | None = None) -> None:
        super().__init__(model)
        self.packing = packing
        self.model_shifts_labels = True
        self.auxiliary_weight = 0.0  # This multiplies the routers' loss.
        self.transform = UNCHANGED
        with torch.no_grad():
            self._probe(probe_batch(device or model.device))

    @property
    def is_fused(self) -> bool:
        return self.why_not_fused is None and can_fuse(self.head)

    def __call__(self, batch: Batch) -> torch.Tensor:
        inputs = self.packing.model_inputs(batch)
        if self.is_fused:
            return self._fused(inputs, batch)
        labels = batch.labels if self.model_shifts_labels else next_tokens(batch.labels)
        return self.model(**inputs, labels=labels).loss.float() * _count_labels(batch)

    def predict(self, batch: Batch) -> LabelledLogits:
        return _labelled(self.model(**self.packing.model_inputs(batch)).logits, next_tokens(batch.labels))

    def _fused(self, inputs: dict[str, Any], batch: Batch) -> torch.Tensor:
        # The loss is taken inside the model's own forward, so whatever comes before the head still happens.
        losses = []

        def take_loss(hidden: torch.Tensor) -> torch.Tensor:
            losses.append(
                head_loss(self.head, hidden, next_tokens(batch.labels), batch.labelled, self.transform, self.tile)
            )
            return hidden.new_empty((*hidden.shape[:-1], 0))

        with forward_replaced(self.head, take_loss):
            output = self.model(**inputs)
        (loss,) = losses
        return loss + self.auxiliary_weight * _count_labels(batch) * output.aux_loss if self.auxiliary_weight else loss

    def _probe(self, batch: Batch) -> None:
        """Set `why_not_fused` by replacing the head's output with large known logits, and checking the model's loss."""
        inputs = self.packing.model_inputs(batch)
        planted = []

        def plant(hidden: torch.Tensor) -> torch.Tensor:
            shape = (*hidden.shape[:-1], self.head.out_features)
            logits = 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
            logits.view(-1)[:2] = torch.tensor(_TINY_AND_HUGE)
            planted.append(logits.to(hidden.device))
            return planted[-1].clone()

        with explaining_causal_failure(self.model), contextlib.ExitStack() as planting:
            if can_fuse(self.head):
                planting.enter_context(forward_replaced(self.head, plant))
                if token_rows_of(self.head):  # The fused loss adds those rows' logits itself.
                    planting.enter_context(self.head.register_forward_hook(lambda *_: planted[-1].clone()))
            output = self.model(**inputs, labels=batch.labels)
        if output.loss is None:
            raise Fp8Error(f"{type(self.model).__name__} gives no loss. Train it in your own loop with fp8cli.convert.")
        auxiliary = float(getattr(output, "aux_loss", None) or 0.0)
        weight = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", None)
        self.auxiliary_weight = float(weight or 0.0) if auxiliary else 0.0
        rest = output.loss.item() - self.auxiliary_weight * auxiliary

        def distance(targets: torch.Tensor) -> float:
            return abs(rest - F.cross_entropy(output.logits[0].float(), targets[0]).item())

        # Decoders taken from sequence-to-sequence models expect labels that are already shifted.
        shifted = distance(next_tokens(batch.labels))
        self.model_shifts_labels = not distance(batch.labels) < shifted
        # A model that computes its loss in bf16 rounds it, and the tolerance allows for that.
        tolerance = 4 * torch.finfo(output.loss.dtype).eps * abs(output.loss.item())
        transform = _transform_between(planted[0], output.logits) if planted else None
        self.transform = transform or UNCHANGED
        if len(planted) != 1:
            self.why_not_fused = "its head is not one plain linear layer"
        elif transform is None:
            self.why_not_fused = "it changes its logits by more than a scale and a softcap"
        elif (auxiliary and weight is None) or min(shifted, distance(batch.labels)) > tolerance:
            self.why_not_fused = "its loss is more than cross-entropy and its routers' loss"
        else:
            try:
                self._fused(inputs, batch)
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                log.debug("The fused loss fails: %s", error)
                self.why_not_fused = "it needs its logits after the head"


def _transform_between(planted: torch.Tensor, logits: torch.Tensor) -> LogitTransform | None:
    """Return the scale and softcap that turn the head's planted output into the model's logits, if any do."""
    if logits.shape != planted.shape:
        return None
    (tiny, huge), (small, large) = _TINY_AND_HUGE, logits.flatten()[:2].tolist()
    for transform in (LogitTransform(large / huge), LogitTransform(float(f"{small / tiny:.6g}"), large)):
        if large > 0 and torch.allclose(transform(planted), logits.float(), rtol=1e-5, atol=1e-5):
            return transform
    return None


def make_loss(
    model: PreTrainedModel, task: str, seq_len: int, device: torch.device | None = None, resumed: Packing | None = None
) -> Loss:
    if task == "causal":
        return CausalLoss(model, set_up_packing(model, seq_len, device, resumed), device)
    keep_attention_softcap(model)
    return ClassificationLoss(model) if task == "classification" else Loss(model)


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., torch.Tensor] | None) -> Iterator[None]:
    """Give a module another forward for a while, unless that is None."""
    if forward:
        module.forward = forward
    try:
        yield
    finally:
        if forward:
            del module.forward
