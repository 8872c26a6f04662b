"""TRL's SFTTrainer on rows of 15 tokens."""

import sys

import torch
from datasets import Dataset
from evidence import evidence
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

folder, method = sys.argv[1:]
rows = torch.randint(256, (8, 15), generator=torch.Generator().manual_seed(0))
trainer = SFTTrainer(
    folder,
    SFTConfig("out", max_steps=3, per_device_train_batch_size=1, learning_rate=1e-2, use_cpu=True, bf16=True),
    train_dataset=Dataset.from_dict({"input_ids": rows.tolist()}),
    peft_config=LoraConfig(r=4, target_modules="all-linear") if method == "lora" else None,
)
with evidence(trainer.model):
    trainer.train()
trainer.save_model("final")
