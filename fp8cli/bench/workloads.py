"""Named model shapes and batches, so that a benchmark needs no download. Imports no torch."""

from typing import Any, NamedTuple

from fp8cli.plans.recipes import RECIPES


class Preset(NamedTuple):
    config: dict[str, Any]  # For transformers' AutoConfig.
    step: dict[str, int]  # Defaults for StepConfig.


_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
_TIED = {"tie_word_embeddings": True}
_FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3-4b-12": {
        "model_type": "gemma3_text",
        "vocab_size": 262208,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1024,
    },
    "gemma4-12": {
        "model_type": "gemma4_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 12,
        "num_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "granite-8b-8": {
        "model_type": "granite",
        "vocab_size": 49159,
        "hidden_size": 4096,
        "intermediate_size": 12800,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "logits_scaling": 16.0,
        "residual_multiplier": 0.22,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.0078125,
        "max_position_embeddings": 131072,
    },
    "phi4-6": {
        "model_type": "phi3",
        "vocab_size": 100352,
        "hidden_size": 5120,
        "intermediate_size": 17920,
        "num_hidden_layers": 6,
        "num_attention_heads": 40,
        "num_key_value_heads": 10,
        "max_position_embeddings": 16384,
        "original_max_position_embeddings": 16384,
    },
    "olmo3-7b-8": {
        "model_type": "olmo3",
        "vocab_size": 100288,
        "num_hidden_layers": 8,
        "max_position_embeddings": 65536,
    },
    "qwen3.5-4b-8": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 8,
        "tie_word_embeddings": True,
    },
}

PRESETS = {
    # Llama-3-8B's widths, with 8 of its 32 layers.
    "8b-8": Preset(
        {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8},
        {"batch_size": 4, "seq_len": 2048},
    ),
    # Llama-3.1-8B.
    "llama-8b": Preset(
        {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "max_position_embeddings": 131072},
        {"batch_size": 2, "seq_len": 2048},
    ),
    # Llama-3.2-1B.
    "1b": Preset(
        {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, **_TIED},
        {"batch_size": 4, "seq_len": 2048},
    ),
    # Qwen2.5-1.5B.
    "qwen-1.5b": Preset(
        {
            "model_type": "qwen2",
            "vocab_size": 151936,
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_hidden_layers": 28,
            "num_attention_heads": 12,
            "num_key_value_heads": 2,
            **_TIED,
        },
        {"batch_size": 16, "seq_len": 1024, "grad_accum": 4},
    ),
    # Other families: each has the widths of the model that it is named for, and the number of layers that follows.
    **{name: Preset(config, {"batch_size": 4, "seq_len": 2048}) for name, config in _FAMILIES.items()},
    # Mixtral-8x7B's widths, with 2 of its 32 layers.
    "mixtral-2": Preset({"model_type": "mixtral", "num_hidden_layers": 2}, {"batch_size": 8, "seq_len": 2048}),
    # Qwen3-30B-A3B's widths, with 4 of its 48 layers.
    "qwen3-moe-4": Preset({**_QWEN3_MOE, "num_hidden_layers": 4}, {"batch_size": 8, "seq_len": 2048}),
    "qwen3-30b-a3b": Preset({**_QWEN3_MOE, "num_hidden_layers": 48}, {"batch_size": 4, "seq_len": 2048}),
    "gpt-oss-20b-4": Preset(
        {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32}, {"batch_size": 4, "seq_len": 2048}
    ),
    "qwen3-14b": Preset(
        {
            "model_type": "qwen3",
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_hidden_layers": 40,
            "num_attention_heads": 40,
            "num_key_value_heads": 8,
        },
        {"batch_size": 2, "seq_len": 2048},
    ),
}

# What `fp8 bench` can time, in running order.
CONTENDERS = {
    "bf16-eager": "stock transformers with fused AdamW",
    "bf16-compiled": "the same, with each block compiled, and the head compiled with its loss",
    "bf16-looped-experts": "bf16-compiled with transformers' eager experts, in place of its grouped ones",
    "bf16-flex": "bf16-compiled with transformers' flex attention",
    "liger": "bf16-eager with Liger's kernels",
    "unsloth": "unsloth in bf16, with its own checkpointing under --activation-checkpointing",
    "torchao": "bf16-compiled with torchao's tensorwise float8, head in bf16",
    "torchao-sdpa": "torchao with transformers' own attention, which builds a dense mask for a sliding window",
    "torchao-head": "torchao with the head in float8 too",
    "torchao-rowwise": "bf16-compiled with torchao's rowwise float8, head in bf16",
    "torchao-rowwise-head": "torchao-rowwise with the head in float8 too",
    **{f"fp8-{recipe}": f"fp8 train --recipe {recipe}" for recipe in ("bf16", *RECIPES)},
    "fp8-head": "fp8 train --head fp8",
    "fp8-all": "fp8 train --layers all",
    "fp8-bf16-experts": "fp8 train --exclude '*experts*'",
    "fp8-recompute-mlp": "fp8 train --recompute-mlp",
    "fp8-host-moments": "fp8 train with all of AdamW's moments on the host, as a low --max-memory would choose",
    "fp8-uncapped": "fp8 train without --max-memory",
    "fp8-unfused": "fp8 train --no-fuse",
    "fp8-eager": "fp8 train --no-compile",
    "fp8-packed": "fp8 train on rows packed with samples of random lengths",
    "fp8": "fp8 train",
}


def peer_package(contender: str) -> str | None:
    """Return the package that a row needs, if it times another trainer."""
    return {"torchao": "torchao", "liger": "liger_kernel", "unsloth": "unsloth"}.get(contender.partition("-")[0])
