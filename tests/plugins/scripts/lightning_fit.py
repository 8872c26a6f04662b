"""Lightning's Trainer on two processes, which it starts itself."""

import sys

import lightning
import torch
from evidence import evidence
from transformers import AutoModelForCausalLM


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2, weight_decay=0)


module = LanguageModel()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, barebones=True)
with evidence(module):
    trainer.fit(module, torch.utils.data.DataLoader(torch.randint(256, (8, 15))))
