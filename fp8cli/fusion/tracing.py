"""Records the ops that each block of a cloned model runs, and their values, during the model's own forward pass."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from fp8cli.compat.linear_attention import CONVOLUTION, DELTA_RULE, delta_rule_namespaces
from fp8cli.fusion.cloning import LowRankLinear, dummy_convolution, dummy_delta_rule, random_like, set_gain
from fp8cli.fusion.intercepting import (
    METADATA,
    Announced,
    apart_from,
    flat_arguments,
    tensors_among,
    tensors_and_floats,
)
from fp8cli.fusion.structure import LinearInfo, describe_norm


class Setting(NamedTuple):
    """The sizes and magnitudes of one traced pass."""

    batch: int
    length: int
    stream: float  # the magnitude of each block's input
    linears: float  # the gain of each linear


# The sizes tell a tensor's batch and length from its other dimensions. The last magnitudes reveal any clipping.
SETTINGS = (Setting(1, 2, 1.0, 1.0), Setting(2, 3, 1e-2, 1e-1), Setting(3, 2, 1e2, 1e3))


class Op(NamedTuple):
    """One call in a block. Tensors are numbered in the order in which the block first meets them."""

    function: Any  # a torch function, a LinearInfo, a NormInfo, or None for a call that no unit can replace
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    floats: tuple[float, ...]
    returns_sequence: bool
    is_replaceable: bool  # It changes no input, draws no random number, and autograd sees what it computes.


@dataclass
class Trace:
    """One call of one block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ops: list[Op] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)  # each op's other arguments, as text
    tensors: list[torch.Tensor] = field(default_factory=list)  # The first is the block's input.
    escaping: set[int] = field(default_factory=set)  # tensors that something besides `ops` reads
    mutated: set[int] = field(default_factory=set)  # tensors whose memory is written again
    numbers: dict[int, int] = field(default_factory=dict)  # by each tensor's id

    def add(self, tensor: torch.Tensor) -> int:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def number(self, tensor: torch.Tensor) -> int:
        return self.numbers[id(tensor)] if id(tensor) in self.numbers else self.add(tensor)

    @property
    def key(self) -> Any:
        """All that the block computes. Blocks with equal keys have the same units."""
        shapes = tuple(tensor.shape for tensor in self.tensors)
        return tuple(self.ops), tuple(self.constants), shapes, frozenset(self.escaping), frozenset(self.mutated)


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.traces: dict[nn.Module, Trace | None] = {}
        self.current: Trace | None = None
        self.makers: dict[int, Trace] = {}  # by the id of each tensor that a block made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace = kwargs or {}, self.current
        if func in METADATA:
            return func(*args, **kwargs)
        flat, (inputs, floats) = flat_arguments(args, kwargs), tensors_and_floats(args, kwargs)
        for tensor in inputs:
            if (maker := self.makers.get(id(tensor), trace)) is not trace and maker is not None:
                maker.escaping.add(maker.number(tensor))
        if trace is None:
            return func(*args, **kwargs)

        numbers, versions = tuple(map(trace.number, inputs)), [x._version for x in inputs]
        if _may_write(func, kwargs):  # Keep the values from before the write.
            written = memory_of(inputs[0])
            for number, tensor in enumerate(trace.tensors):
                if memory_of(tensor) == written:
                    trace.mutated.add(number)
                    trace.tensors[number] = _snapshot(tensor)
        generator = torch.get_rng_state() if floats else None  # A rare dropout might leave the values as they are.
        result = func(*args, **kwargs)
        is_random = generator is not None and not torch.equal(generator, torch.get_rng_state())
        is_in_place = versions != [x._version for x in inputs]
        if not is_in_place:
            result = apart_from(inputs, result)
        outputs = tensors_among(result)
        self.makers.update((id(tensor), trace) for tensor in outputs)
        is_tracked = torch.is_grad_enabled() and all(x.requires_grad for x in outputs)
        function = func.name if isinstance(func, Announced) else func
        is_replaceable = bool(outputs) and is_tracked and not (is_in_place or is_random) and function is not None
        returns_sequence = not isinstance(result, torch.Tensor)
        op = Op(function, numbers, tuple(map(trace.add, outputs)), floats, returns_sequence, is_replaceable)
        trace.ops.append(op)
        trace.constants.append(repr([x for x in flat if isinstance(x, int | str | slice | torch.dtype | None)]))
        return result

    def run_block(self, block: nn.Module, size: float, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run a block on a fresh random input, and record its ops."""
        x = (random_like(hidden_states.shape, "cpu", torch.float32, 2) * size).requires_grad_().clone()
        trace = Trace((x.detach().clone(), *args), kwargs)
        self.traces[block] = None if block in self.traces or x.ndim != 3 else trace  # A block may run only once.
        self.current = trace
        trace.add(x)
        try:
            result = type(block).forward(block, x, *args, **kwargs)
        finally:
            self.current = None
        trace.escaping.update(map(trace.number, tensors_among(result)))
        return result


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor's values. The copy holds the original, so that no new tensor can take its id."""
    snapshot = tensor.clone()
    vars(snapshot)["original"] = tensor
    return snapshot


def _may_write(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    in_place_operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
    return (name.endswith("_") and not name.endswith("__")) or name in in_place_operators or bool(kwargs.get("inplace"))


def _announce_leaf(name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a linear, a norm, or another module with parameters or a stand-in forward, as one op."""
    info: Any = None
    if isinstance(module, LowRankLinear):
        is_usual = not module.is_transposed and len(args) == 1
        info = LinearInfo(name, module.in_features, module.out_features, module.bias is not None) if is_usual else None
    elif len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor) and args[0].ndim:
        with torch._C.DisableTorchFunction():
            info = describe_norm(name, module, args[0].shape[-1])
    if (
        info is None
        and not module._parameters
        and hasattr(forward, "__self__")
        and not isinstance(module, LowRankLinear)
    ):
        return forward(*args, **kwargs)  # An activation or a dropout is traced op by op.
    return Announced(info, forward).announce(*args, **kwargs)


@contextlib.contextmanager
def dummy_linear_attention(module: nn.Module) -> Iterator[None]:
    """Replace the functions of any linear-attention layers with cheap ones."""
    namespaces = delta_rule_namespaces(module)
    saved = [{name: namespace[name] for name in (DELTA_RULE, CONVOLUTION)} for namespace in namespaces]
    for namespace in namespaces:
        namespace.update({DELTA_RULE: dummy_delta_rule, CONVOLUTION: dummy_convolution})
    try:
        yield
    finally:
        for namespace, functions in zip(namespaces, saved, strict=True):
            namespace.update(functions)


class _TraceComplete(Exception):
    pass


def _run_blocks(model: nn.Module, ids: torch.Tensor, blocks: Sequence[nn.Module]) -> None:
    """Run another library's model as far as its last block. Its head may be a closure over the real embedding."""

    def stop(*_: Any) -> None:
        raise _TraceComplete

    with blocks[-1].register_forward_hook(stop), contextlib.suppress(_TraceComplete):
        model(ids)


def trace_blocks(model: nn.Module, blocks: Sequence[nn.Module], setting: Setting) -> dict[nn.Module, Trace | None]:
    """Run a clone from `clone_for_tracing` on some tokens, and return the traces of these blocks of it."""
    tracer, replaced = _Tracer(), {}
    for block in blocks:
        replaced[block] = functools.partial(tracer.run_block, block, setting.stream)
        set_gain(block.modules(), setting.linears)
        for name, module in block.named_modules():
            if not module._modules or "forward" in vars(module):
                replaced[module] = functools.partial(_announce_leaf, name, module, module.forward)
    own = {module: vars(module).get("forward") for module in replaced}
    ids = torch.zeros(setting.batch, setting.length, dtype=torch.int64)
    try:
        for module, forward in replaced.items():
            vars(module)["forward"] = forward
        with dummy_linear_attention(model), tracer:
            if isinstance(model, PreTrainedModel):
                model(input_ids=ids, use_cache=False)
            else:
                _run_blocks(model, ids, blocks)
    finally:
        for module, earlier in own.items():
            vars(module).pop("forward")
            vars(module).update({"forward": earlier} if earlier else {})
    return tracer.traces
