"""The forward and backward passes of the fused MLP, from x [T, H] to [T, H].

The activation's kernel writes float8 directly, and its backward kernel recomputes the down GEMM's operand. An MLP
either saves gate and up [T, 2I], or recomputes them, and can then take its tokens one tile at a time.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from fp8cli.float8.weight_cache import WeightCastCache
from fp8cli.fusion import projection
from fp8cli.fusion.adapters import from_row
from fp8cli.fusion.projection import Projection, SavedState, UnitCall, project, zero_amaxes
from fp8cli.fusion.structure import Modules
from fp8cli.fusion.units.exact import ExactOutputs, notify_of_gemms, own_linear, own_projections
from fp8cli.fusion.units.norm_gemm import (
    Input,
    SavedInput,
    SaveFirst,
    norm_gemm,
    norm_gemm_backward,
    restored,
    save,
    saved_in_float8,
    take,
)
from fp8cli.kernels.cast.stacked import Gradient
from fp8cli.kernels.layouts import Operand, row_tiles
from fp8cli.kernels.lora.adapted_gate import Term
from fp8cli.model.activations import FUNCTIONS

if TYPE_CHECKING:
    from fp8cli.fusion.units.mlp import Mlp


class _Arguments(NamedTuple):
    """The MLP's input and parameters, or their gradients, or their `needs_input_grad` flags."""

    given: Input
    first: Projection
    down: Projection

    @classmethod
    def of(cls, values: Any) -> "_Arguments":
        return cls(*take(iter(values), Input, Projection, Projection))

    def flat(self) -> list[Any]:
        return [value for part in self for value in part]

    def tile(self, rows: slice) -> "_Arguments":
        layers = (layer._replace(lora_masks=from_row(layer.lora_masks, rows.start)) for layer in self[1:])
        return _Arguments(self.given._replace(x=self.given.x[rows]), *layers)


class _Hidden(NamedTuple):
    wide: Any  # gate and up [T, 2I]
    max_gain: torch.Tensor  # [T]
    amax: torch.Tensor  # of the activation's output
    lacks_adapters: bool  # Their term is not in `wide`, and the activation's kernels add it.


# The forward pass's results that the backward pass needs: of the first GEMM, its input, the activation and the second.
_State = tuple[SavedState, SavedInput, _Hidden, SavedState]


def run_mlp(call: UnitCall, unit: "Mlp", *values: Any) -> Any:
    """Return x itself, if there is a norm (see `UnitCall.streams`), and the MLP's output."""
    if call.recomputes_mlp:
        return _RecomputedMlp.apply(call, unit, SaveFirst.apply(*values), *values)
    return _SavedMlp.apply(call, unit, *values)


def run_exact_mlp(modules: Modules, call: UnitCall, unit: "Mlp", *values: Any) -> Any:
    """Return what `run_mlp` does, from the model's own modules. `exact` explains why."""
    parts = own_projections(unit, modules, values[0])

    def outputs() -> list[torch.Tensor]:
        gate, *up = parts[0].chunk(2, -1) if unit.activation.is_gated and len(parts) == 1 else parts
        hidden = FUNCTIONS[unit.activation.function](gate)
        out = own_linear(modules[unit.down.name], (hidden * up[0] if up else hidden)[None])
        return [out if unit.multiplier == 1 else out * unit.multiplier]

    return ExactOutputs.apply(call, unit, outputs, _exact_backward, SaveFirst.apply(*values, *parts), *values)


def _exact_backward(
    call: UnitCall, unit: "Mlp", saved: Iterator[Any], needs: Sequence[bool], grad_stream: Any, gradients: Any
) -> list[Any]:
    """Measure what a fused forward pass would have recorded, and then run the usual backward pass."""
    (given, first, down), wanted = (arguments := _Arguments.of(saved)), _Arguments.of(needs)
    wide, (*first_amaxes, hidden_amax, down_amax) = torch.cat(list(saved), 1), zero_amaxes(given.x, 4)
    _, first_state, own = norm_gemm(call, unit.norm, given, first, first_amaxes)
    operand, max_gain, _ = _activated(call, unit, wide, None, down, hidden_amax)
    state = (first_state, own, _Hidden(wide, max_gain, hidden_amax, False), project(call, down, operand, down_amax)[1])
    del operand
    notify_of_gemms(first, wanted.first, any(wanted.given), given.x)
    notify_of_gemms(down, wanted.down, True, given.x)
    return _backward(call, unit, arguments, wanted, state, grad_stream, *gradients).flat()


def _gate_and_up(
    call: UnitCall, unit: "Mlp", arguments: _Arguments, lacks_adapters: bool
) -> tuple[torch.Tensor, SavedState, SavedInput]:
    first = arguments.first._replace(lora_b=None) if lacks_adapters else arguments.first
    (wide,), state, own = norm_gemm(call, unit.norm, arguments.given, first, zero_amaxes(arguments.given.x, 2))
    return wide, state, own


def _term(first: Projection, state: SavedState, lacks_adapters: bool) -> Term | None:
    return (state.lora_hidden, first.lora_b.t()) if lacks_adapters else None


def _fused_down_a(down: Projection, lacks_adapters: bool) -> torch.Tensor | None:
    """Return the down projection's A, if the activation's kernels run its GEMMs. They cannot apply dropout."""
    return down.lora_a if lacks_adapters and not down.lora_masks else None


def _activated(
    call: UnitCall, unit: "Mlp", wide: torch.Tensor, term: Term | None, down: Projection, amax: torch.Tensor
) -> tuple[Operand, torch.Tensor, torch.Tensor | None]:
    """Return the down GEMM's operand, `max_gain`, and the hidden values of its adapter if they come for free."""
    if term is None:
        operand, max_gain = call.kernels.activation.activate_cast(wide, unit.activation, call.input_cast(amax))
        return operand, max_gain, None
    # A GEMM needs tiles, and a row's scale needs the whole row, so these are two kernels.
    hidden = call.kernels.adapted_gate.activate(wide, term, unit.activation, _fused_down_a(down, True))
    operand = call.kernels.stacked.cast_straight([hidden.values], call.input_cast(amax))
    return operand, hidden.max_gain, hidden.lora_hidden


def _forward(call: UnitCall, unit: "Mlp", arguments: _Arguments) -> tuple[torch.Tensor, _State]:
    given, first, down = arguments
    trains = any(x is not None and x.requires_grad for x in (*first[:4], down.first))
    ranks = [0 if layer.lora_a is None else len(layer.lora_a) for layer in (first, down)]
    lacks_adapters = unit.fuses_adapters(*ranks) and not trains
    wide, first_state, own = _gate_and_up(call, unit, arguments, lacks_adapters)
    (hidden_amax, down_amax), term = zero_amaxes(given.x, 2), _term(first, first_state, lacks_adapters)
    operand, max_gain, lora_hidden = _activated(call, unit, wide, term, down, hidden_amax)
    (out,), down_state = project(call, down, operand, down_amax, multiplier=unit.multiplier, lora_hidden=lora_hidden)
    return out, (first_state, own, _Hidden(wide, max_gain, hidden_amax, lacks_adapters), down_state)


def _recomputed(call: UnitCall, unit: "Mlp", arguments: _Arguments, hidden: _Hidden, down_state: SavedState) -> _State:
    """Compute again the large tensors that `_RecomputedMlp` has dropped. The down GEMM need not run."""
    wide, first_state, own = _gate_and_up(call, unit, arguments, hidden.lacks_adapters)
    if arguments.down.lora_a is not None and _fused_down_a(arguments.down, hidden.lacks_adapters) is None:
        term = _term(arguments.first, first_state, hidden.lacks_adapters)
        (data, scale), *_ = _activated(call, unit, wide, term, arguments.down, *zero_amaxes(wide, 1))
        down_state = down_state._replace(lora_input=data, lora_input_scale=scale)
    return first_state, own, hidden._replace(wide=wide), down_state


def _backward(
    call: UnitCall,
    unit: "Mlp",
    arguments: _Arguments,
    wanted: _Arguments,
    state: _State,
    grad_stream: torch.Tensor | None,
    grad_out: torch.Tensor,
) -> _Arguments:
    (given, first, down), (first_state, own, (wide, max_gain, hidden_amax, lacks_adapters), down_state) = (
        arguments,
        state,
    )
    del state
    dy = projection.cast_gradient(call, [grad_out], down, wanted.down, down_state, unit.multiplier)
    grad_down, lora_term = projection.bias_lora_gradients(call, down, wanted.down, down_state, dy)
    later_term = lora_term[:2] if lora_term and _fused_down_a(down, lacks_adapters) is not None else None
    grad_hidden = projection.input_gradient(call, down, down_state, dy, None if later_term else lora_term)
    settings = (unit.activation, max_gain, *zero_amaxes(grad_out, 1), call.backward[0].dtype)
    if term := _term(first, first_state, lacks_adapters):
        dy8, grad_b, grad_a = call.kernels.adapted_gate.activate_backward(
            grad_hidden, later_term, wide, term, *settings
        )
        grad_wide, hidden_t = Gradient(dy8, None, None, (call.kernels.low_rank.shrink(dy8, term[1]), grad_b)), None
        grad_down = grad_down._replace(lora_a=grad_a) if later_term else grad_down
    else:
        copies = (
            wanted.first.trains,
            wanted.first.bias,
            (call.backward[1].dtype, hidden_amax) if wanted.down.trains else None,
        )
        grad_wide, hidden_t = call.kernels.activation.activate_backward(grad_hidden, wide, *settings, *copies)
    del grad_hidden, wide, down_state
    if hidden_t:
        grad_down = projection.with_weight_gradients(grad_down, call, down, dy, hidden_t)
    del hidden_t, dy
    saved = (given, first, first_state, own)
    return _Arguments(*norm_gemm_backward(call, unit.norm, saved, wanted[:2], grad_wide, grad_stream), grad_down)


class _SavedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: UnitCall, unit: "Mlp", *values: Any) -> Any:
        given, first, down = arguments = _Arguments.of(values)
        out, (first_state, own, hidden, down_state) = _forward(call, unit, arguments)
        if unit.saves_float8:
            given, own = saved_in_float8(call, given, own, first)
        save(ctx, *given, *first, *down, *first_state, *own, *hidden, *down_state)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.unit = call._replace(streams={}), unit
        return given.x.view_as(given.x) if unit.norm else None, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: torch.Tensor | None, grad_out: torch.Tensor | None) -> Any:
        if grad_out is None:  # Only the residual stream was used.
            return None, None, grad_stream, *[None] * (len(ctx.needs_input_grad) - 3)
        saved = restored(ctx)
        arguments, wanted = _Arguments.of(saved), _Arguments.of(ctx.needs_input_grad[2:])
        state: Any = take(saved, SavedState, SavedInput, _Hidden, SavedState)
        with torch.cuda.device_of(grad_out), torch.autocast(grad_out.device.type, enabled=False):
            return None, None, *_backward(ctx.call, ctx.unit, arguments, wanted, state, grad_stream, grad_out).flat()


class _RecomputedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: UnitCall, unit: "Mlp", saver: torch.Tensor, *values: Any) -> Any:
        arguments, ctx.tiles = _Arguments.of(values), []
        x = arguments.given.x
        tiles, out = row_tiles(len(x), call.mlp_tile), None
        with _shared_casts(arguments, len(tiles)):
            for rows in tiles:
                part, (_, _, hidden, down_state) = _forward(call, unit, arguments.tile(rows))
                # What is kept takes a few bytes for each token.
                hidden, down_state = hidden._replace(wide=None), down_state._replace(lora_input=None)
                ctx.tiles.append((rows, hidden, down_state))
                out = _placed(part, out, rows, len(x))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.unit, ctx.saver = call._replace(streams={}), unit, saver.grad_fn
        return x.view_as(x) if unit.norm else None, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: torch.Tensor | None, grad_out: torch.Tensor | None) -> Any:
        if grad_out is None:
            return None, None, None, grad_stream, *[None] * (len(ctx.needs_input_grad) - 4)
        call, unit = ctx.call, ctx.unit
        arguments, wanted = _Arguments.of(restored(ctx.saver)), _Arguments.of(ctx.needs_input_grad[3:])
        grad_x, totals = None, list[Any]()
        on_device, no_autocast = torch.cuda.device_of(grad_out), torch.autocast(grad_out.device.type, enabled=False)
        with on_device, no_autocast, _shared_casts(arguments, len(ctx.tiles)):
            for rows, *kept in ctx.tiles:
                tile, dy = arguments.tile(rows), (None if grad_stream is None else grad_stream[rows], grad_out[rows])
                part, *others = _backward(call, unit, tile, wanted, _recomputed(call, unit, tile, *kept), *dy).flat()
                grad_x = None if part is None else _placed(part, grad_x, rows, len(grad_out))
                totals = [x if x is None else x.add_(y) for x, y in zip(totals, others, strict=False)] or others
                del part, others
        return None, None, None, grad_x, *totals


def _shared_casts(arguments: _Arguments, tiles: int) -> Any:
    """Return a context in which several tiles share the casts of the weights."""
    return WeightCastCache([arguments.first.first, arguments.down.first] if tiles > 1 else []).in_use()


def _placed(part: torch.Tensor, whole: torch.Tensor | None, rows: slice, tokens: int) -> torch.Tensor:
    """Write a tile into the tensor for all the tokens, which the first tile allocates."""
    if len(part) == tokens:
        return part
    whole = part.new_empty((tokens, part.shape[1])) if whole is None else whole
    whole[rows] = part
    return whole
