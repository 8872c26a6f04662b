"""A loop of one's own through accelerate, asking for accelerate's float8, with the optimizer made first."""

import sys

import torch
from accelerate import Accelerator
from evidence import evidence
from transformers import AutoModelForCausalLM

accelerator = Accelerator(mixed_precision="fp8")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
model, optimizer = accelerator.prepare(model, optimizer)
with evidence(model):
    tokens = torch.randint(256, (1, 15), device=accelerator.device)
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
accelerator.end_training()
