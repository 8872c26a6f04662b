"""The training steps that we compare with: well-tuned stock transformers, alone or with torchao, Liger or unsloth."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from fp8cli.attention.packed import LIBRARY_ATTENTION
from fp8cli.attention.support import has_sinks
from fp8cli.compat.linear_attention import CONVOLUTION, delta_rule_namespaces, reference_of
from fp8cli.hardware.archs import MULTIPLE
from fp8cli.model.blocks import blocks_of
from fp8cli.plans.savings import Savings
from fp8cli.training.batching.batches import Batch
from fp8cli.training.batching.packing import Packing, set_up_packing
from fp8cli.training.config import StepConfig
from fp8cli.training.step.converted_model import prepare_blocks
from fp8cli.training.step.loss import next_tokens
from fp8cli.training.step.planning import sequence_length

Step = Callable[[Sequence[Batch]], object]


def convert_with_torchao(model: PreTrainedModel, with_head: bool, emulated: bool, recipe: str = "tensorwise") -> int:
    """Convert the linears that torchao can take, and return their number."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import Float8Linear

    head = model.get_output_embeddings()

    def fits(module: nn.Linear, name: str) -> bool:
        is_wanted = (with_head or module is not head) and ".lora_" not in name
        return is_wanted and not any(size % MULTIPLE for size in module.weight.shape)

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulated)
    convert_to_float8_training(model, module_filter_fn=fits, config=config)
    return sum(isinstance(module, Float8Linear) for module in model.modules())


def peer_step(model: PreTrainedModel, config: StepConfig, compiled: bool) -> Step:
    """Return a stock training step. It never synchronizes with the GPU, not even to read its loss."""
    head = model.get_output_embeddings()
    checkpointed = config.activation_checkpointing * len(list(blocks_of(model)))
    prepare_blocks(model, Savings(checkpointed), compiled=compiled)

    @torch.compile
    def head_and_loss(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).flatten(0, 1).float(), next_tokens(labels).flatten())

    def loss_of(batch: Batch) -> torch.Tensor:
        if compiled:
            return head_and_loss(model.base_model(input_ids=batch.input_ids, use_cache=False)[0], batch.labels)
        return model(input_ids=batch.input_ids, labels=batch.labels, use_cache=False).loss

    return _step(model, config, loss_of)


def apply_liger(model: PreTrainedModel) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=model)


def unsloth_step(build: Callable[[], PreTrainedModel], config: StepConfig) -> tuple[Any, Step]:
    """Return unsloth's model and its step. unsloth loads only from a folder, which must hold some tokenizer."""
    from unsloth import FastLanguageModel

    checkpointing = {"use_gradient_checkpointing": "unsloth" if config.activation_checkpointing else False}
    with tempfile.TemporaryDirectory(prefix="fp8-bench-") as folder:
        model: Any = build()
        length = sequence_length(model, config)
        model.save_pretrained(folder)
        del model
        special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        words = models.WordLevel({token: index for index, token in enumerate(special.values())}, "<unk>")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special).save_pretrained(folder)
        loading = {"dtype": torch.bfloat16, "load_in_4bit": False, "full_finetuning": not config.lora}
        model, _ = FastLanguageModel.from_pretrained(folder, max_seq_length=length, **loading, **checkpointing)
    if config.lora:
        model = FastLanguageModel.get_peft_model(model, r=config.lora, lora_alpha=config.alpha, **checkpointing)
    FastLanguageModel.for_training(model, **checkpointing)

    def loss_of(batch: Batch) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=batch.input_ids, labels=batch.labels, use_cache=False).loss

    return model, _step(model, config, loss_of)


def _step(model: PreTrainedModel, config: StepConfig, loss_of: Callable[[Batch], torch.Tensor]) -> Step:
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, config.lr, config.betas, weight_decay=config.weight_decay, fused=True)

    def step(batches: Sequence[Batch]) -> None:
        for batch in batches:
            (loss_of(batch.to(model.device)) / len(batches)).backward()
        if config.clip:
            torch.nn.utils.clip_grad_norm_(parameters, config.clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def share_our_attention(model: PreTrainedModel, config: StepConfig) -> None:
    """Give a peer the libraries' attention kernels that we use, without stock's GPU sync to detect packing.

    Those are torch's and cuDNN's for sliding windows, and flash-linear-attention's. Our convolution and sinks are
    left out.
    """
    if not has_sinks(model) and set_up_packing(model, sequence_length(model, config)) is Packing.CU_SEQLENS:
        model.set_attn_implementation(LIBRARY_ATTENTION)
    for namespace in delta_rule_namespaces(model):
        namespace[CONVOLUTION] = reference_of(namespace[CONVOLUTION])
