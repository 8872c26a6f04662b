"""torchtitan 0.4's trainer on its debug models. The few parts that need CUDA are replaced, so that a CPU runs it."""

import functools
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

tokenizer, data, variant = sys.argv[1:]

# Other modules of torchtitan import these by name, so they are set first.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), lambda *_: None),
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
)


def with_out_dtype(gemm):
    """A CPU has no GEMM with an output dtype of its own, which torchtitan's bf16 weight gradients use."""

    @functools.wraps(gemm)
    def run(*operands, out_dtype=None, **kwargs):
        return gemm(*(operand.to(out_dtype or operand.dtype) for operand in operands), **kwargs)

    return run


torch.mm, torch.addmm = with_out_dtype(torch.mm), with_out_dtype(torch.addmm)


def causal_attention(q, k, v, *_, scale, enable_gqa=False, **__):
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return out.transpose(0, 1)


def build_trainer():
    from torchtitan.components.data.text_datasets import DATASETS
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import LoRATransform, apply_transforms, quantization
    from torchtitan.models.common.attention import attention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
    from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

    attention.varlen_attn = causal_attention
    DATASETS["c4_test"].source.load_dataset_kwargs["data_files"] = data
    layouts = {
        "pipeline": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2, "pipeline_parallel_schedule": "1F1B"},
        "tensor": {"tensor_parallel_degree": 2},
    }
    recipe = qwen3_moe_debug if variant.endswith("experts") else llama3_debugmodel
    config = recipe(seq_len=40, parallelism=ParallelismConfig(**layouts.get(variant, {})))
    config.hf_assets_path, config.debug.seed = tokenizer, 0
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = 6, 40
    config.model.local_compile_regions = []
    config.model.layers = config.model.layers[: 2 if recipe is llama3_debugmodel else 1]
    if recipe is llama3_debugmodel:
        for layer in config.model.layers:
            layer.feed_forward.w13.out_features = layer.feed_forward.w2.in_features = 250
    if variant == "lora":
        config = apply_transforms(config, [LoRATransform(rank=8, alpha=64.0, target_modules=["wqkv", "wo", "w13"])])
    if variant == "mxfp8-experts":
        quantization.has_cuda_capability = lambda *_: True
        config.model = quantization.MXFP8GroupedLinearConverter.Config().build().convert(config.model)
    return config.build()


def train(trainer):
    from evidence import evidence

    (model,) = trainer.engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    log = trainer.metrics_processor.log
    with evidence(model) as facts:
        facts["losses"] = []

        def record(step, loss, *args, **kwargs):
            facts["losses"].append(loss)
            log(step, loss, *args, **kwargs)

        trainer.metrics_processor.log = record
        trainer.train()
        facts["state"] = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    trainer.close()
    torch.distributed.destroy_process_group()


train(build_trainer())
