"""torchtitan's Llama, through its float8 converter. Its trainer needs CUDA, so one MLP is trained by hand."""

import torch
from evidence import evidence
from torchtitan.components.quantization import float8
from torchtitan.models.llama3 import llama3_configs

float8.has_cuda_capability = lambda *_: True
config = llama3_configs["debugmodel"](attn_backend="flex")
mlp = config.layers[0].feed_forward
mlp.w1.out_features = mlp.w3.out_features = mlp.w2.in_features = 250
config = float8.Float8LinearConverter.Config(recipe_name="rowwise", filter_fqns=["lm_head"]).build().convert(config)
model = config.build()
model.init_states()
mlp = model.layers["0"].feed_forward
optimizer = torch.optim.SGD(mlp.parameters(), lr=0.1)
with evidence(mlp) as facts:
    mlp(torch.randn(1, 15, 256, requires_grad=True)).square().sum().backward()
    optimizer.step()
    facts["classes"] = {name: type(module).__name__ for name, module in model.named_modules()}
