"""Implements `fp8 convert`: checks that a plan runs, then writes the model's folder with the plan in it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from fp8cli.conversion.apply import apply_plan, revert
from fp8cli.conversion.proof import prove_float8_ran
from fp8cli.errors import Fp8Error, first_line
from fp8cli.float8.observers import observe_float8
from fp8cli.hardware.target import Target
from fp8cli.hf.aux_files import edit_config, read_aux_files, write_aux_files
from fp8cli.hf.configs import load_config
from fp8cli.hf.folder.disk import write_atomically
from fp8cli.hf.folder.manifest import Manifest, written_files
from fp8cli.hf.folder.replacing import replacing_model, require_empty, require_replaceable, writing_to
from fp8cli.hf.loading import build_model, load_model
from fp8cli.hf.quantization import refuse_quantized
from fp8cli.hf.weights.finite import require_finite
from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.writer import WeightsWriter
from fp8cli.model.experts import weights_of
from fp8cli.model.layers import Layer, find_layers
from fp8cli.planner.planner import make_plan, resolve_request
from fp8cli.plans.plan import PLAN_FILE, Plan

log = logging.getLogger(__name__)

CHECK_TOKENS = 15  # An odd count makes the check cover the padding of tokens.


def convert_folder(
    source: str, output: Path, planning: Mapping[str, Any], *, overwrite: bool, trust_remote_code: bool
) -> Plan:
    with writing_to(output):
        require_empty(output, overwrite)
        request = resolve_request(planning, "convert", source)
        config = load_config(source, trust_remote_code)
        refuse_quantized(source, config)
        plan = make_plan(build_model(config, "meta", torch.bfloat16, trust_remote_code), request)
        model = load_model(source, config, "auto", trust_remote_code)
        for name, parameter in model.named_parameters():
            require_finite(name, parameter, source)
        if plan.float8_layers:
            ran = check_plan(model, plan, _check_device(model, request.target))
            log.info("Checked by a forward and backward pass: %d layers ran in float8.", ran)
        if output.resolve() == Path(source).resolve():
            _add_plan(output, plan)
        else:
            _copy_with_plan(WeightsWriter(Weights.of_model(source, config), model.requires_grad_(False)), output, plan)
    return plan


def _add_plan(folder: Path, plan: Plan) -> None:
    """Add a plan to the source's folder. The manifest goes first, or the plan would mark all its files as ours."""
    Manifest(written_files(folder) | {PLAN_FILE: None}).save(folder)
    write_atomically(folder / PLAN_FILE, plan.to_yaml())


def _copy_with_plan(writer: WeightsWriter, output: Path, plan: Plan) -> None:
    writer.require_finite_extras()
    aux_files = read_aux_files(writer.source)
    edit_config(aux_files, {})
    require_replaceable(output, {**aux_files, **dict.fromkeys(writer.file_names)})
    with replacing_model(output) as staging:
        writer.write(staging)
        write_aux_files(staging, aux_files)
        plan.save(staging / PLAN_FILE)


def check_plan(model: PreTrainedModel, plan: Plan, device: torch.device) -> int:
    """Run the converted model forward and backward, then revert it. Return how many layers ran in float8."""
    model.to(device).eval()
    inputs: dict[str, torch.Tensor] | None
    try:
        inputs = _dummy_inputs(model)
        with torch.no_grad():
            _dummy_loss(model(**inputs))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("This model takes no made-up input (%s), so each layer is checked alone.", first_line(error))
        inputs = None

    apply_plan(model, plan)
    try:
        with observe_float8() as seen:
            if inputs is not None:
                _dummy_loss(model(**inputs)).backward()
            else:
                planned = {layer.name for layer in plan.float8_layers}
                for layer in (x for x in find_layers(model) if x.name in planned):
                    _dummy_loss([_run_alone(model, layer)]).backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                raise Fp8Error(f"The check gave {name} a gradient that is not finite. Look for NaN in the weights.")
        return prove_float8_ran(model, plan, seen)
    finally:
        model.zero_grad(set_to_none=True)
        revert(model)


def _run_alone(model: PreTrainedModel, layer: Layer) -> torch.Tensor:
    """Return one layer's output for random tokens. A model's own experts run inside their block."""
    module = model.get_submodule(layer.name)
    like = weights_of(module)[0]
    if layer.own:
        block = model.get_submodule(layer.name.rsplit(".", layer.own.levels_up)[0])
        out = block(torch.randn(1, CHECK_TOKENS, layer.own.width).to(like).requires_grad_())
        return out[0] if isinstance(out, tuple) else out
    x = torch.randn(CHECK_TOKENS, layer.in_features).to(like)
    routing = (torch.zeros_like(x[:, :1], dtype=torch.int64), torch.ones_like(x[:, :1]))
    return module(x.requires_grad_(), *(routing if layer.kind == "experts" else ()))


def _check_device(model: PreTrainedModel, target: Target) -> torch.device:
    # The check holds the weights, their gradients and a float8 copy.
    if target.device.type == "cuda" and 2.6 * model.get_memory_footprint() > torch.cuda.mem_get_info()[0]:
        log.warning("The model is too large for one GPU, so the check is emulated on the CPU.")
        return torch.device("cpu")
    return target.device


def _dummy_inputs(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    ids = torch.arange(3, 3 + CHECK_TOKENS, device=model.device)[None]
    inputs = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    if name == "input_ids":
        return {**inputs, name: ids}
    shape: tuple[int, ...] = (16000,)  # a second of sound
    if name == "pixel_values":
        shape = (config.num_channels, config.image_size, config.image_size)
    elif name == "input_features":
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    return {**inputs, name: torch.randn(1, *shape, device=model.device, dtype=model.dtype)}


def _dummy_loss(outputs: Any) -> torch.Tensor:
    # The first output of a mixture of experts may be its routers' loss, which does not reach the head.
    logits = getattr(outputs, "logits", None)
    return (logits if isinstance(logits, torch.Tensor) else outputs[0]).float().square().mean()
