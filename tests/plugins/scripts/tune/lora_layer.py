"""Prints how far, in relative terms, the float8 LoRA layer's output and gradients lie from torchtune's own."""

import copy

import torch
from omegaconf import OmegaConf
from torchtune import config

torch.manual_seed(0)
settings = {"_component_": "torchtune.modules.peft.LoRALinear", "in_dim": 64, "out_dim": 250, "rank": 4, "alpha": 12}
layer = config.instantiate(OmegaConf.create({**settings, "use_bias": True, "dropout": 0.5}))
torch.nn.init.normal_(layer.lora_b.weight, std=0.1)
exact = copy.deepcopy(layer)
config.instantiate(OmegaConf.create({"_component_": "torch.optim.SGD"}), layer.lora_b.parameters())
x, dy = torch.randn(15, 64, requires_grad=True), torch.randn(15, 250)


def results(module, disabled):
    torch.manual_seed(1)
    module.disabled = disabled
    y = module(x)
    return y, *torch.autograd.grad(y, [x] if disabled else [x, module.lora_a.weight, module.lora_b.weight], dy)


for disabled in (False, True):
    for actual, expected in zip(results(layer, disabled), results(exact, disabled), strict=True):
        print(((actual - expected).norm() / expected.norm()).item())
