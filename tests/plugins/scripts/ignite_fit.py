import torch
from evidence import evidence
from ignite.engine import create_supervised_trainer
from torch import nn

model = nn.Sequential(nn.Linear(64, 250), nn.GELU(), nn.Linear(250, 64))
trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss())
with evidence(model):
    trainer.run([(torch.randn(15, 64), torch.randn(15, 64))])
