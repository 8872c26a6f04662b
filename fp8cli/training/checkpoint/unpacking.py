"""Turns a checkpoint into the folder that its run would have saved at that step, for `fp8 export`.

The model stays on the meta device, and each tensor is joined from the ranks' shards as it is written.
"""

import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import key_groups
from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, UsageError, first_and_count
from fp8cli.hf.aux_files import write_aux_files
from fp8cli.hf.folder.metrics_file import write_lines
from fp8cli.hf.folder.run_record import METRICS, RECORD, record_in
from fp8cli.hf.loading import build_model, is_in_head
from fp8cli.hf.model_card import card_files
from fp8cli.hf.weights.files import ADAPTER_CONFIG
from fp8cli.hf.weights.fingerprints import is_conclusive, refuse_other_base, stored_fingerprint
from fp8cli.hf.weights.reader import Weights
from fp8cli.training.checkpoint.folder import (
    FOLDER,
    STATE,
    Checkpoint,
    Damaged,
    best_step_of,
    checked_state,
    step_named,
)
from fp8cli.training.checkpoint.shards import WholeTensors
from fp8cli.training.checkpoint.state import MODEL
from fp8cli.training.config import merge_settings
from fp8cli.training.model_spec import ModelSpec
from fp8cli.training.output.result import AdapterOutput, Loaded, ModelOutput, Output
from fp8cli.training.output.run_folder import RunFolder, read_record
from fp8cli.training.resuming import resumed_settings

log = logging.getLogger(__name__)


class RunCheckpoint(NamedTuple):
    run: RunFolder
    checkpoint: Checkpoint

    def unpack(self, folder: Path, base: str | None, any_base: bool, trusted: bool) -> None:
        """Write the model or the adapter. `base` is --base, and `any_base` --allow-different-base."""
        tensors, record = WholeTensors(self.checkpoint.path), self.run.record
        spec = self._spec(base, trusted)
        stored = Weights.of_model(spec.base, spec.config)
        model = build_model(spec.config, "meta", getattr(torch, record["dtype"]), trusted, spec.auto_class)
        loaded = Loaded(model, _not_loaded(model, spec, stored), stored)
        output: Output
        if spec.run.lora:
            self._require_same_base(spec, stored, any_base)
            output = AdapterOutput(spec, None, loaded, record.get("trained_tokens", ()))
        else:
            output = ModelOutput(spec, None, loaded)
            output.writer.freeze_unsaved()
        # A checkpoint has a tied parameter under its first name.
        own, keys = model.state_dict(keep_vars=True), {x: MODEL + name for name, x in model.named_parameters()}
        if missing := [key for x, key in keys.items() if x.requires_grad and x.numel() and key not in tensors]:
            raise Fp8Error(f"{self.checkpoint.path} lacks {first_and_count(missing)}. Use the run's transformers.")

        def read(name: str) -> torch.Tensor | None:
            key = keys.get(own[name], MODEL + name)
            return tensors.read(key).view(own[name].shape) if key in tensors else None

        output.write_from(folder, read)
        self._write_records(folder, output)

    def _spec(self, base: str | None, trusted: bool) -> ModelSpec:
        record = self.run.record
        config, _ = merge_settings({}, resumed_settings(self.run, {"trust_remote_code": trusted}))
        try:
            own = base or self.run.extended_base
            spec = ModelSpec(config, lambda _: record.get("task", "causal"), record.get("lora_settings", {}), own)
        except Fp8Error as error:
            raise Fp8Error(f"{error} If the run's model has moved, add --base.") from error
        spec.read_tokenizer()
        spec.stop_tokens = record.get("stop_tokens", ())
        if "classes" in record:
            spec.set_classes(record["classes"])
        return spec

    def _require_same_base(self, spec: ModelSpec, stored: Weights, any_base: bool) -> None:
        record = self.run.record
        if record.get("model_fingerprint") in (None, stored_fingerprint(spec.meta_model, spec.edited(stored))):
            return
        problem = f"{spec.base} does not match the model that the run in {self.run.path} began with"
        refuse_other_base(problem, only_warn=any_base or not is_conclusive(record))

    def _write_records(self, folder: Path, output: Output) -> None:
        """Write run.json, the metrics and the card, as of the checkpoint's step."""
        step = self.checkpoint.state["step"]
        lines = [line for line in self.run.metrics() if line["step"] <= step]
        last = lines[-1] if lines and lines[-1]["step"] == step else {}
        record = self.run.record | {"status": "finished", "saved_step": step}
        record |= {name: last.get(name) for name in ("eval_loss", "eval_accuracy")}
        (folder / RECORD).write_text(json.dumps(record))
        write_lines(folder / METRICS, lines)
        write_aux_files(folder, card_files(record, lines, output.aux_files))


def find_checkpoint(location: str) -> RunCheckpoint | None:
    """Return the checkpoint that `location` is, or that stands for a run that has not finished. Else return None."""
    path = Path(os.path.abspath(location))  # noqa: PTH100 (resolving a link might leave the run's folder)
    has_model = (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file()
    if not has_model and ((path / STATE).is_file() or path.parent.name == FOLDER):
        return _named(path)
    record = record_in(path)
    if not record or record.get("status") == "finished" or (has_model and "extensions" not in record):
        return None
    run = RunFolder(path, path, read_record(path))
    latest = run.checkpoints.latest(record.get("id"), Ranks())
    if has_model and (not latest or latest.state["step"] <= record["extensions"][-1]["after"]):
        return None
    if not latest:
        raise Fp8Error(f"The run in {location} has no model and no checkpoint yet. To go on: {run.resume_command}")
    best = record["config"].get("keep_best") and best_step_of(latest.state)
    is_other = best and best != latest.state["step"]
    chosen = (is_other and run.checkpoints.checked(best, record.get("id"), Ranks())) or latest
    which = "best" if chosen.state["step"] == best else "newest"
    log.info("The run has not finished. Using its %s checkpoint, of step %d.", which, chosen.state["step"])
    return RunCheckpoint(run, chosen)


def _named(path: Path) -> RunCheckpoint:
    folder, step = path.parents[1], step_named(path)
    if not record_in(folder):
        raise Fp8Error(f"{path} needs its run's {RECORD}. Keep it in the run's folder, as RUN/{FOLDER}/step-N.")
    run = RunFolder(folder, folder, read_record(folder))
    steps = run.checkpoints.steps()
    if step is None and path.name.removeprefix("step-").isdecimal():  # The zeros may be left out.
        step = int(path.name.removeprefix("step-"))
    if step not in steps:
        raise UsageError(
            f"{path} is no checkpoint. The run has: {', '.join(x.name for x in steps.values()) or 'none'}."
        )
    try:
        return RunCheckpoint(
            run, Checkpoint(steps[step], checked_state(steps[step], step, run.record.get("id"), Ranks()))
        )
    except Damaged as error:
        raise Fp8Error(f"{path} is damaged: {error}. Export another checkpoint.") from error


def _not_loaded(model: PreTrainedModel, spec: ModelSpec, stored: Weights) -> list[str]:
    """Name the parameters of a new head, which the run began from random values."""
    shapes = spec.edited(stored).shapes
    found = {group.name: shapes[group.keys[0]] for group in key_groups(model, shapes)}
    heads = ((name, x) for name, x in model.named_parameters() if spec.auto_class and is_in_head(model, name))
    return sorted(name for name, x in heads if found.get(name) != x.shape)
