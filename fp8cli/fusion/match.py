"""Traces a model's blocks, finds the units in each, and checks on the CPU that a block computes the same with them."""

import functools
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp8cli.attention.support import replaces_eager_attention
from fp8cli.compat.hf_models import float32_patterns
from fp8cli.fusion.cloning import clone_for_tracing, on_cpu, set_gain
from fp8cli.fusion.gathering import CannotFuseError, require, require_fusable
from fp8cli.fusion.graph import Graph
from fp8cli.fusion.intercepting import tensors_among
from fp8cli.fusion.program import Program, make_program, run_program
from fp8cli.fusion.structure import MAX_WIDTH, LinearInfo, agree, base_linear, inner_blocks
from fp8cli.fusion.tracing import SETTINGS, Trace, dummy_linear_attention, trace_blocks
from fp8cli.fusion.units import UNITS
from fp8cli.hardware.archs import MULTIPLE

_CACHED_KINDS = 32
# A block is left to the compiler if its own ops would write more than this share of what its layers move.
_MOST_UNFUSED = 0.3
_NOT_FOR_TEXT = "it is not part of a model for text"


@dataclass
class _Kind:
    """The traces that stand for all blocks which run the same ops, and their programs by the linears to fuse."""

    clone: nn.Module
    traces: list[Trace]
    programs: dict[tuple[frozenset[str], bool], Program | str] = field(default_factory=dict)


_kinds: OrderedDict[Any, _Kind | str] = OrderedDict()


@dataclass(frozen=True)
class TracedBlock:
    block: nn.Module
    kind: _Kind | str  # or why the block cannot be fused

    @functools.cached_property
    def linears(self) -> dict[str, nn.Linear]:
        """The linears that the block calls and that the fused kernels can take, by their names within it."""
        ops = [] if isinstance(self.kind, str) else self.kind.traces[0].ops
        infos = [op.function for op in ops if isinstance(op.function, LinearInfo)]
        fitting = [x for x in infos if x.in_features % MULTIPLE == x.out_features % MULTIPLE == 0]
        found = {x.name: self.block.get_submodule(x.name) for x in fitting if 0 < x.in_features <= MAX_WIDTH}
        return {name: linear for name, module in found.items() if (linear := base_linear(module))}

    def program(self, names: Collection[str], is_exact: bool = False) -> Program:
        """Return the block's program with these of its `linears` in float8, or raise CannotFuseError."""
        if isinstance(self.kind, str):
            raise CannotFuseError(self.kind)
        key, programs = (frozenset(names), is_exact), self.kind.programs
        if key not in programs:
            try:
                with on_cpu():
                    programs[key] = _match(self.kind, *key)
            except CannotFuseError as reason:
                programs[key] = str(reason)
        if isinstance(program := programs[key], str):
            raise CannotFuseError(program)
        require("forward" not in vars(self.block), "its forward has been replaced")
        require_fusable(self.block, program.names)
        return program


def traced_blocks(model: nn.Module) -> list[TracedBlock]:
    """Trace each block within the model that holds it, whose own code then makes the block's arguments."""
    blocks, owners = list(inner_blocks(model)), {}
    for is_owner in (_embeds_tokens, lambda module: isinstance(module, PreTrainedModel)):
        for module in filter(is_owner, model.modules()):  # An inner model comes later, and replaces the outer one.
            owners.update(dict.fromkeys(inner_blocks(module), module))
    by_owner = defaultdict(list)
    for block in blocks:
        by_owner[owners.get(block)].append(block)
    kinds: dict[nn.Module, _Kind | str] = {}
    for owner, own in by_owner.items():
        try:
            kinds |= _trace(owner, own)
        except CannotFuseError as reason:
            kinds |= dict.fromkeys(own, str(reason))
    return [TracedBlock(block, kinds[block]) for block in blocks]


def _embeds_tokens(module: nn.Module) -> bool:
    """Return whether a module has an embedding beside its list of blocks, as a decoder of any library does."""
    children = list(module.children())
    has_parts = all(any(isinstance(child, kind) for child in children) for kind in (nn.Embedding, nn.ModuleList))
    return has_parts and not isinstance(module, nn.ModuleDict)


def _require_traceable(owner: PreTrainedModel) -> None:
    require("input_ids" in inspect.signature(owner.forward).parameters, _NOT_FOR_TEXT)
    require(not owner.config.is_encoder_decoder, "it is part of an encoder-decoder model")
    # The compiler gains most on eager attention, unless `fp8 train` will replace it.
    is_eager = owner.config._attn_implementation not in ALL_ATTENTION_FUNCTIONS
    require(not is_eager or replaces_eager_attention(owner), "its attention is eager")
    precise = float32_patterns(owner, in_any_dtype=True)
    embeddings = (name for name, child in owner.named_children() if isinstance(child, nn.Embedding))
    require(not any(name in precise for name in embeddings), "it keeps its residual stream in float32")


def _trace(owner: nn.Module | None, blocks: list[nn.Module]) -> dict[nn.Module, _Kind | str]:
    if owner is None:
        raise CannotFuseError(_NOT_FOR_TEXT)
    if isinstance(owner, PreTrainedModel):
        _require_traceable(owner)
    with on_cpu():
        clones = clone_for_tracing(owner)
        first = trace_blocks(clones[owner], [clones[block] for block in blocks], SETTINGS[0])
        keys = {block: trace.key for block in blocks if (trace := first.get(clones[block]))}
        kinds = {key: _kinds[key] for key in keys.values() if key in _kinds}
        if new := {key: clones[block] for block, key in keys.items() if key not in kinds}:
            runs = [first, *(trace_blocks(clones[owner], list(new.values()), setting) for setting in SETTINGS[1:])]
            for key, clone in new.items():
                traces = [trace for run in runs if (trace := run.get(clone)) and tuple(trace.ops) == key[0]]
                is_regular = len(traces) == len(SETTINGS)
                kinds[key] = _Kind(clone, traces) if is_regular else "its ops depend on its input"
    _kinds.update(kinds)
    while len(_kinds) > _CACHED_KINDS:
        _kinds.popitem(last=False)
    return {x: kinds[keys[x]] if x in keys else "the model does not call it once on [B, S, H]" for x in blocks}


def _match(kind: _Kind, eligible: frozenset[str], is_exact: bool) -> Program:
    modules = dict(kind.clone.named_modules())
    graph = Graph(kind.traces, modules, eligible, is_exact)
    for unit in UNITS:
        unit.find(graph)
    program = make_program(graph)
    require(program.linears, f"it has no float8 linear whose sizes are multiples of {MULTIPLE}")
    linears = [op.function for op in graph.ops if isinstance(op.function, LinearInfo)]
    elements = sum(linear.in_features + linear.out_features for linear in linears) + program.opaque_elements
    require(is_exact or program.unfused_elements <= _MOST_UNFUSED * elements, "the units would cover too little of it")
    _require_same_results(kind, program, modules)
    return program


def _require_same_results(kind: _Kind, program: Program, modules: dict[str, nn.Module]) -> None:
    """Run the block as written, and then with each unit's formula in its place."""
    (x, *args), kwargs = kind.traces[1].args, kind.traces[1].kwargs
    set_gain(modules.values(), 1.0)

    def forward() -> list[torch.Tensor]:
        return tensors_among(kind.clone.forward(x.clone(), *args, **kwargs))

    def refuse(reason: str) -> None:
        raise CannotFuseError(reason)

    formulas = [functools.partial(unit.formula, modules) for unit in program.units]
    with torch.no_grad(), dummy_linear_attention(kind.clone):
        torch.default_generator.manual_seed(0)
        expected = forward()
        torch.default_generator.manual_seed(0)
        actual = run_program(program, formulas, modules, forward, x, refuse)
    pairs = zip(actual, expected, strict=True)
    require(all(agree(got.float(), want.float()) for got, want in pairs), "its units change its output")
