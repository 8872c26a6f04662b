"""torchao with FSDP2 and float8 all-gather, in the order that torchtune's `enable_fp8_training` has."""

import torch
from evidence import evidence
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
# gloo has no float8 type. Beside the biases, FSDP gathers the weights as bytes.
model = nn.Sequential(nn.Linear(64, 250), nn.GELU(), nn.Linear(250, 64))
convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with evidence(model) as facts:
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(15, 64)).square().sum().backward()
        optimizer.step()
        precompute_float8_dynamic_scale_for_fsdp(model)
    facts["shard"] = type(model[0].weight.to_local()).__name__
torch.distributed.destroy_process_group()
