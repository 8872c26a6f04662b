import importlib
import re
import sys

import pytest
import torch
from torch import nn

from tests.launching import SCRIPTS, assert_trained_in_float8, fp8_run, free_port, read_evidence
from tests.plugins.scripts.evidence import evidence
from tests.support import float8_names

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mlp():
    return nn.Sequential(nn.Linear(64, 250), nn.GELU(), nn.Linear(250, 64))


def no_cluster(package):
    """Left to look for one, Lightning starts MPI wherever mpi4py is installed."""
    return importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()


def trainer_and_module(package, device, build):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        configure_model = build

        def training_step(self, x):
            return self.net(x).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net.parameters(), lr=1e-2, weight_decay=0)

    return lightning.Trainer(
        accelerator=device, devices=1, max_steps=2, barebones=True, plugins=no_cluster(package)
    ), Module()


def batches():
    return torch.utils.data.DataLoader(torch.randn(30, 64), batch_size=15)


@pytest.mark.slow
def test_the_trainer_on_two_processes(tmp_path, llama_folder):
    command = [sys.executable, SCRIPTS / "lightning_fit.py", llama_folder]
    report = fp8_run(tmp_path, "--", *command, variables={"MASTER_PORT": str(free_port())}).stderr
    for rank in (0, 1):
        assert_trained_in_float8(read_evidence(tmp_path, rank), world=2)
        assert re.search(f"rank {rank} of 2: LanguageModel .lightning.* ran in 15 of 15 layers", report)
    assert re.search(r"model\.lm_head .* forward stays in bf16", report)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_model_built_in_configure_model_and_a_frozen_teacher(patch, device, package):
    net, teacher = mlp(), mlp().requires_grad_(False)

    def build(module):
        module.net, module.teacher = net, teacher

    patches = patch(layers="all", misfit="pad")
    trainer, module = trainer_and_module(package, device, build)
    trainer.validate(module, batches(), verbose=False)
    assert not float8_names(module)
    with evidence(net) as facts:
        trainer.fit(module, batches())
    assert_trained_in_float8(facts)
    assert float8_names(module) == ["net.0", "net.2"]
    assert "part of a frozen model" in patches.report()


def test_a_module_that_calls_torchao_is_not_converted_again(patch):
    from torchao import float8

    def build(module):
        module.net = float8.convert_to_float8_training(mlp(), module_filter_fn=lambda _, name: name == "0")

    patch()
    trainer, module = trainer_and_module("lightning.pytorch", "cpu", build)
    trainer.fit(module, batches())
    assert float8_names(module) == ["net.0"]


@pytest.mark.parametrize(
    ("package", "precision", "together"),
    [
        ("lightning.fabric", "bf16-true", True),
        ("lightning.fabric", "32", False),
        ("lightning_fabric", "bf16-mixed", True),
    ],
)
def test_fabric(patch, device, package, precision, together):
    patches, lightning = patch(layers="all", misfit="pad"), importlib.import_module(package)
    fabric = lightning.Fabric(accelerator=device, devices=1, precision=precision, plugins=no_cluster(package))
    net, teacher = mlp().to(device), mlp().requires_grad_(False)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, weight_decay=0)
    if together:
        model, optimizer = fabric.setup(net, optimizer)
    else:
        model, optimizer = fabric.setup_module(net), fabric.setup_optimizers(optimizer)
    fabric.setup_module(teacher)
    with evidence(net) as facts:
        fabric.backward(model(torch.randn(15, 64, device=device)).square().mean())
        optimizer.step()
    assert_trained_in_float8(facts)
    assert not float8_names(teacher)
    assert "ran in 2 of 2 layers" in patches.report()
