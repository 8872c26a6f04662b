"""torchtune's LoRA layer, which multiplies by its base weight itself. Imports torchtune."""

import torch
from torchtune.modules.peft import LoRALinear

from fp8cli import Float8Layer


class Float8LoRALinear(Float8Layer, LoRALinear):
    plain_class = LoRALinear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer: LoRALinear = self
        base = self.float8_product(x)
        if layer.disabled:
            return base
        return base + layer.alpha / layer.rank * layer.lora_b(layer.lora_a(layer.dropout(x)))

    def float8_lora(self) -> tuple[torch.Tensor, torch.Tensor, float, float] | None:
        layer: LoRALinear = self
        dropout = getattr(layer.dropout, "p", 0.0) * layer.dropout.training
        return None if layer.disabled else (layer.lora_a.weight, layer.lora_b.weight, layer.alpha / layer.rank, dropout)
