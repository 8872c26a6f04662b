"""Compiles and checkpoints a model block by block."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error


def compile_blocks(model: nn.Module) -> None:
    """In place, so that names stay. Blocks that are alike share one graph, which is compiled once."""
    for block in _blocks(model):
        block.compile()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists, and the norms outside them."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        elif type(child).__name__.endswith("RMSNorm"):
            yield child
        else:
            yield from _blocks(child)


def checkpoint_blocks(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise Fp8Error(f"{type(model).__name__} cannot checkpoint. Leave out --activation-checkpointing.")
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
