"""Chooses what to train a model for, from its config and the data."""

import contextlib

from transformers import PreTrainedModel

from fp8cli.data.examples import Document
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource
from fp8cli.errors import Fp8Error
from fp8cli.hf.tasks import has_class_for, own_task
from fp8cli.training.config import TrainConfig

_OWN_LOOP = "train it in your own loop with fp8cli.convert"


def default_task(model: PreTrainedModel) -> str:
    """Return the task that the model's config implies, without looking at the data."""
    is_encoder = not getattr(model.config, "is_encoder_decoder", False) and has_class_for(model.config, "mlm")
    if task := own_task(model) or ("mlm" if is_encoder else None):
        return task
    raise Fp8Error(f"fp8 train knows no task for a {type(model).__name__}. Name one with --task, or {_OWN_LOOP}.")


def choose_task(model: PreTrainedModel, config: TrainConfig, source: DataSource) -> str:
    task: str = config.task
    if task == "auto":
        task = "classification" if config.layout == "labelled" else default_task(model)
        if task == "mlm" and _has_labels(config, source):
            task = "classification"
    if task != own_task(model) and not has_class_for(model.config, task):
        raise Fp8Error(
            f"transformers has no {model.config.model_type} model for {task}. Change --task, or {_OWN_LOOP}."
        )
    return task


def _has_labels(config: TrainConfig, source: DataSource) -> bool:
    """Return whether the first record has a label column. Errors are left for when the data is read."""
    with contextlib.suppress(Fp8Error):
        layouts = LayoutDetector("classification", config.layout, config.column)
        for records in source.contents(layouts, DataReport()):
            if not isinstance(records, Document) and (first := next(records, None)):
                # Beside input_ids, a list of labels is a language model's.
                label = first.fields.get("label", first.fields.get("labels"))
                return layouts.detect(first, DataReport()) == "labelled" or isinstance(label, str | int | float)
    return False
