"""Times one layer of experts, forward and backward, in float8 and as transformers groups it in bf16. Needs a GPU.

python benchmarks/experts.py measure FILE    # adds a line for each shape, number of tokens and mode
python benchmarks/experts.py compare FILE    # beside the cost model; needs no GPU

There is no CUDA graph here, so a small layer may wait for the host. The cost model gives the GPU's time alone.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

import fp8cli
from fp8cli.hardware.target import resolve_target
from fp8cli.hf.loading import build_model
from fp8cli.model.layers import Layer, find_layers
from fp8cli.planner.cost import CostModel
from fp8cli.plans.options import PlanOptions
from fp8cli.plans.recipes import fused_expert_gemms

SHAPES = {
    "Mixtral-8x7B": {"model_type": "mixtral"},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe"},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32},
}
TOKENS = (2048, 8192, 16384)


def one_block(shape: str) -> tuple[Any, Layer]:
    model = build_model(AutoConfig.for_model(**SHAPES[shape], num_hidden_layers=1), "meta", torch.bfloat16)
    return model, next(layer for layer in find_layers(model) if layer.stack)


def milliseconds(module: Any, layer: Layer, tokens: int, compiled: bool) -> float:
    """Tokens choose their experts at random."""
    from triton.testing import do_bench

    assert layer.stack
    each = round(layer.token_share * layer.stack.experts)
    weights, choices = torch.rand(tokens, layer.stack.experts, device="cuda").topk(each)
    x, dy = torch.randn(2, tokens, layer.in_features, device="cuda", dtype=torch.bfloat16)
    inputs = [x.requires_grad_(), weights.bfloat16().requires_grad_(), *module.parameters()]
    torch.compiler.reset()
    run = torch.compile(module, dynamic=False) if compiled else module
    return do_bench(lambda: torch.autograd.grad(run(x, choices, inputs[1]), inputs, dy), 50, 200, return_mode="median")


def measure(shape: str) -> list[dict[str, Any]]:
    model, layer = one_block(shape)
    module, lines = model.get_submodule(layer.name).to_empty(device="cuda"), []
    for parameter in module.parameters():
        parameter.data.normal_(std=0.02)
    facts = {"shape": shape, "card": resolve_target("auto").card.name, "transformers": transformers.__version__}
    for tokens in TOKENS:
        for compiled in (True, False):
            bf16 = milliseconds(module, layer, tokens, compiled)
            fp8cli.convert(module, layers="all")
            float8 = milliseconds(module, layer, tokens, compiled)
            fp8cli.revert(module)
            lines.append(facts | {"tokens": tokens, "compile": compiled, "bf16_ms": round(bf16, 2)})
            lines[-1]["fp8_ms"] = round(float8, 2)
    return lines


def predicted_and_measured(line: dict[str, Any]) -> tuple[float, float]:
    """Of the speed-up."""
    model, layer = one_block(line["shape"])
    target = resolve_target(line["card"], emulate=True)
    cost = CostModel(model, [layer], target, PlanOptions(tokens=line["tokens"], compile=line["compile"]))
    return cost.layer_speedup(layer, fused_expert_gemms(target.arch)), line["bf16_ms"] / line["fp8_ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["measure", "compare"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    for shape in SHAPES if arguments.what == "measure" else ():
        with arguments.file.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in measure(shape))
    for line in map(json.loads, arguments.file.read_text().splitlines()):
        how = "{shape:<14} {transformers:<7} {tokens:>6} tokens, compile {compile!s:<5} {bf16_ms:6.2f} {fp8_ms:6.2f} ms"
        print("{}: predicted {:.2f}x, measured {:.2f}x".format(how.format(**line), *predicted_and_measured(line)))


if __name__ == "__main__":
    main()
