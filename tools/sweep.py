"""Tries every architecture of the installed transformers. Needs no GPU and no network.

Each one that builds from its default config is inspected. Each causal one is also shrunk and, if that copy runs in
bf16, run forward and backward with all layers in float8, and again with fused units and packed samples. Each one that
can be shrunk is saved again by fp8, as round_trip.py describes. The sweep fails if fp8 fails where transformers
alone does not. It ends by counting the types that get each fused unit.
"""

import argparse
import contextlib
import functools
import inspect
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
logging.disable(logging.CRITICAL)

import torch
import transformers
from fast_path import check_packing, features_of, fused_gradient
from round_trip import round_trip, save_small_copy
from shrinking import shrunken
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from typer.testing import CliRunner

import fp8cli
from fp8cli.cli import app
from fp8cli.conversion.proof import prove_float8_ran
from fp8cli.errors import first_line
from fp8cli.float8.observers import observe_float8
from fp8cli.hf.loading import build_model
from fp8cli.model.experts import weights_of
from fp8cli.model.layers import Layer, find_layers
from fp8cli.planner.planner import make_plan, resolve_request

STAGES = ("inspect", "float8", "fast", "save")
CAUSAL_STAGES = ("float8", "fast")
MOST_PARAMETERS = 300e6
MOST_LOSS_CHANGE, MOST_LAYER_ERROR = 0.05, 0.15
# For one minus the gradient's cosine. Some random models amplify any rounding, so each is its own yardstick.
LEAST_ALLOWED, MOST_TIMES_SENSITIVITY = 0.02, 5
ROOMY = {"arch": "b300", "recipe": "tensorwise", "layers": "all", "lora": 8, "tokens": 2048}  # so that most models fit
IDS = torch.arange(48).view(2, 24) * 7 % 89 + 10  # no padding token, whose embedding starts as zeros


class Outcome(NamedTuple):
    stage: str
    status: str  # passed, failed, or not tried
    detail: str = ""
    features: Sequence[str] = ()


def inspected(config: PreTrainedConfig) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            build_model(config, "meta", torch.bfloat16)
            config.save_pretrained(folder)
            transformers.AutoConfig.from_pretrained(folder)
        except Exception as error:
            return Outcome("inspect", "not tried", first_line(error.__cause__ or error))
        for flags in (["--arch", "h100"], ["--json"]):
            result = CliRunner().invoke(app, ["inspect", folder, *flags])
            if result.exit_code:
                return Outcome("inspect", "failed", result.stderr.strip().splitlines()[-1])
    return Outcome("inspect", "passed", f"coverage {json.loads(result.stdout)['coverage']:.0%}")


def small_model(config: PreTrainedConfig) -> Any:
    """The first copy that runs in bf16. Raises what the first one did, if none does."""
    errors = []
    for settings in shrunken(config):
        try:
            with torch.device("meta"):
                size = AutoModelForCausalLM.from_config(type(config).from_dict(settings)).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            options = {"dtype": torch.bfloat16, "experts_implementation": "eager"}  # grouped ones refuse odd sizes
            model = AutoModelForCausalLM.from_config(type(config).from_dict(settings), **options).train()
            if not all(x.isfinite().all() for x in loss_and_gradient(model)):
                raise ValueError("its loss or gradient is not finite")
            return model
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors[0]


def loss_and_gradient(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)  # for dropout
    model.zero_grad()
    logits = model(input_ids=IDS, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), IDS.flip(1).flatten())
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients]).float()


def run_in_float8(config: PreTrainedConfig) -> Outcome:
    try:
        model = small_model(config)
    except Exception as error:
        return Outcome("float8", "not tried", first_line(error))
    exact_loss, exact = loss_and_gradient(model)
    with rounded_weights(model):
        sensitivity = distance(loss_and_gradient(model)[1], exact)
    try:
        layers = {layer.name: layer for layer in find_layers(model)}
        plan = fp8cli.convert(model, arch="sm90", emulate=True, layers="all")
        for name in (layer.name for layer in plan.float8_layers):
            model.get_submodule(name).register_forward_hook(functools.partial(check_call, layers[name]))
        with observe_float8() as seen:
            loss, gradient = loss_and_gradient(model)
        ran = prove_float8_ran(model, plan, seen)
    except Exception as error:
        return Outcome("float8", "failed", first_line(error))
    change, off = loss / exact_loss - 1, distance(gradient, exact)
    is_close = abs(change) <= MOST_LOSS_CHANGE and off <= LEAST_ALLOWED + MOST_TIMES_SENSITIVITY * sensitivity
    detail = f"{ran} of {len(plan.layers)} layers ran, loss {change:+.2%}, gradient cosine {1 - off:.3f}"
    return Outcome("float8", "passed" if is_close else "failed", f"{detail} ({1 - sensitivity:.3f} from weights alone)")


def run_on_fast_path(config: PreTrainedConfig) -> Outcome:
    """The units and the CUDA graph are counted at the default config's real widths."""
    try:
        model = small_model(config)
    except Exception as error:
        return Outcome("fast", "not tried", first_line(error))
    try:
        features = check_packing(model)
        with contextlib.suppress(fp8cli.Fp8Error):  # Some default configs do not build.
            full_size = build_model(config, "meta", torch.bfloat16)
            features += features_of(make_plan(full_size, resolve_request(ROOMY, "inspect")))
        exact = loss_and_gradient(model)[1]
        fp8cli.convert(model, arch="sm90", emulate=True, layers="all", fuse=False)
        unfused = distance(loss_and_gradient(model)[1], exact)
        fused = fused_gradient(model, lambda converted: loss_and_gradient(converted)[1])
        if fused is not None and not (off := distance(fused, exact)) <= LEAST_ALLOWED + 2 * unfused:
            raise ValueError(f"the gradient's cosine is {1 - off:.3f} fused, and {1 - unfused:.3f} unfused")
    except Exception as error:
        return Outcome("fast", "failed", first_line(error))
    return Outcome("fast", "passed", ", ".join(features), features)


def distance(gradient: torch.Tensor, exact: torch.Tensor) -> float:
    return 1 - torch.cosine_similarity(gradient.double(), exact.double(), dim=0, eps=0).item()


@contextlib.contextmanager
def rounded_weights(model: Any) -> Iterator[None]:
    """To float8's three bits."""
    exact = {parameter: parameter.data for parameter in model.parameters() if parameter.ndim > 1}
    for parameter, values in exact.items():
        mantissa, exponent = values.float().frexp()
        parameter.data = torch.ldexp((mantissa * 16).round() / 16, exponent).to(values)
    yield
    for parameter, values in exact.items():
        parameter.data = values


def check_call(layer: Layer, module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    """Against the layer's own code, on the same input. That holds even where the model amplifies every error."""
    # A model's own experts may be passed views of their weights, which the gradients must flow through.
    x, *routing = inputs[0].detach(), *(inputs[1:] if layer.own else (tensor.detach() for tensor in inputs[1:]))
    dy = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    trained = [weight for weight in weights_of(module) if weight.requires_grad]

    @torch.enable_grad()
    def results(forward: Any) -> list[torch.Tensor]:
        y = forward(module, x.requires_grad_(), *routing)
        return [y.float(), *(part.float() for part in torch.autograd.grad(y, [x, *trained], dy, retain_graph=True))]

    pairs = zip(results(type(module).forward), results(inspect.unwrap(module.plain_class.forward)), strict=True)
    for index, (actual, exact) in enumerate(pairs if x.numel() else ()):
        if not (error := (actual - exact).norm()) <= MOST_LAYER_ERROR * exact.norm():
            raise ValueError(
                f"{'a gradient' if index else 'the output'} of {layer.name} is {error / exact.norm():.0%} off"
            )
    if layer.stack and inputs[1].shape[1] != round(planned := layer.token_share * layer.stack.experts):
        raise ValueError(f"a token gets {inputs[1].shape[1]} experts of {layer.name}, and the plan counts {planned:g}")


def saved_again(config: PreTrainedConfig) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_small_copy(config, Path(folder, "source"))
        except Exception as error:
            return Outcome("save", "not tried", first_line(error.__cause__ or error))
        try:
            return Outcome("save", "passed", round_trip(Path(folder, "source")))
        except Exception as error:
            return Outcome("save", "failed", first_line(error))


def sweep(stages: Sequence[str], name: str) -> list[Outcome]:
    warnings.simplefilter("ignore")
    try:
        config = CONFIG_MAPPING[name]()
    except Exception as error:
        return [Outcome(stage, "not tried", first_line(error)) for stage in stages if stage not in CAUSAL_STAGES]
    checks = {"inspect": inspected, "float8": run_in_float8, "fast": run_on_fast_path, "save": saved_again}
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return [checks[stage](config) for stage in stages if stage not in CAUSAL_STAGES or is_causal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; default: all")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--stage", action="append", choices=STAGES, help="repeatable; default: all")
    arguments = parser.parse_args()
    stages = arguments.stage or STAGES
    names, counts = arguments.names or sorted(CONFIG_MAPPING.keys()), Counter[tuple[str, str]]()
    features = Counter[str]()
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for name, outcomes in zip(names, pool.map(functools.partial(sweep, stages), names), strict=True):
            for stage, status, detail, own in outcomes:
                features.update(own)
                counts[stage, status] += 1
                print(f"{name:<36}{stage:<9}{status:<11}{detail}", flush=True)
    print(f"transformers {transformers.__version__}, {len(names)} architectures")
    for stage in stages:
        print(
            f"{stage}: "
            + ", ".join(f"{counts[stage, status]} {status}" for status in ("passed", "failed", "not tried"))
        )
    for feature, count in sorted(features.items()):
        print(f"types with {feature}: {count}")
    sys.exit(any(status == "failed" and count for (_, status), count in counts.items()))


if __name__ == "__main__":
    main()
