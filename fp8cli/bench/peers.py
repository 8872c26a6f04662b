"""The training step that we compare with: well-tuned stock transformers in bf16, with or without torchao's float8."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from fp8cli.attention.packed import LIBRARY_ATTENTION
from fp8cli.compat.linear_attention import CONVOLUTION, delta_rule_namespaces, reference_of
from fp8cli.hardware.archs import MULTIPLE
from fp8cli.training.batching.batches import Batch
from fp8cli.training.batching.packing import Packing, set_up_packing
from fp8cli.training.config import StepConfig
from fp8cli.training.step.converted_model import prepare_blocks
from fp8cli.training.step.loss import next_tokens
from fp8cli.training.step.planning import sequence_length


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


def peer_step(model: PreTrainedModel, config: StepConfig, compiled: bool) -> Callable[[Sequence[Batch]], object]:
    """Return a stock training step. It never synchronizes with the GPU, not even to read its loss."""
    model.train()
    head = model.get_output_embeddings()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, config.lr, config.betas, weight_decay=config.weight_decay, fused=True)
    prepare_blocks(model, compiled=compiled, checkpointed=config.activation_checkpointing)

    @torch.compile
    def head_and_loss(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).flatten(0, 1).float(), next_tokens(labels).flatten())

    def loss_of(batch: Batch) -> torch.Tensor:
        if compiled:
            return head_and_loss(model.base_model(input_ids=batch.input_ids, use_cache=False)[0], batch.labels)
        return model(input_ids=batch.input_ids, labels=batch.labels, use_cache=False).loss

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

    Those are torch's and cuDNN's for sliding windows, and flash-linear-attention's. Our convolution is left out.
    """
    if set_up_packing(model, sequence_length(model, config)) is Packing.CU_SEQLENS:
        model.set_attn_implementation(LIBRARY_ATTENTION)
    for namespace in delta_rule_namespaces(model):
        namespace[CONVOLUTION] = reference_of(namespace[CONVOLUTION])
