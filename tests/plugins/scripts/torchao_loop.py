"""A training loop as torchao's README has it: 15 tokens through a 250-wide MLP."""

import sys

import torch
from evidence import evidence
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

recipe, device = sys.argv[1:]
model = nn.Sequential(nn.Linear(64, 250), nn.GELU(), nn.Linear(250, 64), nn.Linear(64, 32)).to(device, torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
convert_to_float8_training(
    model, config=Float8LinearConfig.from_recipe_name(recipe), module_filter_fn=lambda module, name: name != "3"
)
with evidence(model):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(15, 64, device=device, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
