"""Describes stacked experts outside transformers' registry, such as Llama 4's and DBRX's, by running them.

Converting such experts keeps their own `forward`, and replaces only its matmuls. That is possible if `WeightMatmuls`
sees every use of their weights, which a copy of their MoE block shows in milliseconds: its matrices are on the meta
device, and each matmul returns zeros.
"""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.compat.modules import bare_copy, children_of, tensors_of, unwrapped
from fp8cli.compat.torch_ops import default_torch_state, is_modified
from fp8cli.model.experts import weights_of
from fp8cli.model.sites import ModuleSite
from fp8cli.model.weight_matmuls import WeightMatmuls

_CPU = torch.device("cpu")
_WIDTH = ("hidden_size", "d_model")
_MOST_LEVELS = 2  # The MoE block is the parent of Llama 4's experts, and the grandparent of DBRX's.


class OwnExperts(NamedTuple):
    """How a model's own code multiplies by its stacked experts."""

    experts: int
    projections: tuple[tuple[int, int], ...]  # the in and out features of each matmul of an expert, in running order
    token_share: float  # This is 1 if every expert runs on every token, as Llama 4's do.
    levels_up: int  # This many levels above the experts is the block, which takes the hidden states alone.
    width: int  # of those hidden states

    @property
    def matmuls(self) -> int:
        return self.experts * len(self.projections)


class _Recorder(WeightMatmuls):
    """Records the matmuls by the stacks of `experts`, and raises if anything else computes with them."""

    def __init__(self, matrices: Iterable[torch.Tensor], experts: nn.Module) -> None:
        super().__init__(matrices, self._record)
        self._stacks = [stack.untyped_storage() for stack in weights_of(experts)]
        self._is_inside = False
        experts.register_forward_pre_hook(lambda *_: setattr(self, "_is_inside", True))
        experts.register_forward_hook(lambda *_: setattr(self, "_is_inside", False))
        self.shapes: dict[int, set[tuple[int, int]]] = {}  # by the stack's index: the in and out features
        self.multiplications = 0

    def _index(self, value: Any) -> int | None:
        storage = value.untyped_storage() if isinstance(value, torch.Tensor) else None
        return next((index for index, own in enumerate(self._stacks) if own is storage), None)

    def _record(self, x: torch.Tensor, matrix: torch.Tensor, _bias: torch.Tensor | None) -> torch.Tensor:
        outputs, inputs = matrix.shape
        if x.is_meta or x.shape[-1] != inputs:
            raise ValueError("the first operand is not a batch of tokens")
        if (index := self._index(matrix)) is not None:
            if not self._is_inside:
                raise ValueError("the block multiplies by the weights itself, where conversion does not reach")
            self.shapes.setdefault(index, set()).add((inputs, outputs))
            self.multiplications += x.numel() * outputs
        return x.new_zeros(*x.shape[:-1], outputs)

    def run_other(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if any(self._index(x) is not None for x in _tensors_in((*args, *kwargs.values()))):
            is_view = all(self._index(x) is not None and not is_modified(x) for x in _tensors_in(result))
            if not is_view:
                raise ValueError("the weights are used outside a matmul")
        return result


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def describe_own_experts(site: ModuleSite, experts: int) -> OwnExperts | None:
    """Return how the experts at `site` run, or None unless each weight serves only one matmul for each expert."""
    levels = range(1, min(_MOST_LEVELS, len(site.ancestors)) + 1) if site.ancestors else (0,)
    # Some blocks use the name for their inner size, so the whole model's setting is tried too.
    widths = dict.fromkeys(x.setting(_WIDTH) or 0 for x in (site, ModuleSite("", site.lineage[0], ())))
    for levels_up, width in itertools.product(levels, widths):
        with contextlib.suppress(Exception):  # This ancestor may take other arguments.
            return _run_block(site, experts, levels_up, width)
    return None


def _run_block(site: ModuleSite, experts: int, levels_up: int, width: int) -> OwnExperts:
    copies: dict[nn.Module, nn.Module] = {}
    tokens = 1 if levels_up else experts  # Experts without a block around them get a row for each expert.
    with default_torch_state(_CPU), torch.no_grad(), torch.random.fork_rng(devices=[]), _CPU:
        block = _weightless_copy(site.lineage[-1 - levels_up], copies)
        stacks = weights_of(copies[site.module])
        with _Recorder([x for x in block.parameters() if x.is_meta], copies[site.module]) as recorder:
            block(torch.zeros(1, tokens, width, dtype=torch.float32))
    # Unpacking raises if a stack is multiplied in several shapes.
    shapes = {index: shape for index, (shape,) in recorder.shapes.items()}
    if [experts * shapes[index][0] * shapes[index][1] for index in range(len(stacks))] != [x.numel() for x in stacks]:
        raise ValueError("a stack is not one matrix for each expert")
    share = recorder.multiplications / tokens / sum(stack.numel() for stack in stacks)
    return OwnExperts(experts, tuple(shapes.values()), share, levels_up, width)


def _weightless_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """Copy a module as it was before conversion, adapters and hooks. Matrices go on the meta device, all in float32."""
    module = unwrapped(module)
    clone = copies[module] = bare_copy(module)
    for name, tensor in tensors_of(module).items():
        if tensor is None:
            setattr(clone, name, None)
            continue
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point() and "bias" not in name
        stand_in = torch.zeros(tensor.shape, dtype=dtype, device="meta" if is_matrix else _CPU)
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(clone, name, nn.Parameter(stand_in, requires_grad=False) if is_parameter else stand_in)
    for name, child in children_of(module).items():
        clone.add_module(name, None if child is None else _weightless_copy(child, copies))
    return clone
