"""Measures each recipe's error in each layer alone, on the unconverted model's own inputs and gradients.

A layer's KL is estimated to second order. With labels drawn from the model's own predictions, and g the gradient of
their loss at the layer's output, an error e in that output costs E[(g . e)^2] / 2. One backward pass gives g for all.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.accuracy.compare import Reference
from fp8cli.accuracy.inputs import CheckInputs
from fp8cli.float8 import amax_history as past
from fp8cli.float8.experts.layer import experts_gemm
from fp8cli.float8.linear import float8_linear
from fp8cli.float8.operands import Operand, cast_operands
from fp8cli.float8.scaled_mm import scaled_gemm
from fp8cli.float8.spec import Spec, make_spec
from fp8cli.hardware.archs import arch_named
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.moe import stacks
from fp8cli.model.experts import is_in_registry, weights_of
from fp8cli.model.weight_matmuls import WeightMatmuls
from fp8cli.plans.recipes import GemmConfig, LinearGemms, fused_expert_gemms


@dataclass
class Underflow:
    """Counts of the nonzero values before and after a cast to float8."""

    before: int = 0
    after: int = 0

    def cast(self, x: torch.Tensor, spec: Spec, history: torch.Tensor | None, role: int) -> tuple[Operand, Any]:
        """Cast a layer's INPUT, WEIGHT or GRADIENT, and count its values. Return the operand and any delayed amax."""
        assert spec.forward
        is_weight, amaxes = role == past.WEIGHT, past.of(history, role)
        operand, _, amax = cast_operands(x, spec, spec.forward[is_weight], None, amaxes, is_weight=is_weight)
        assert operand
        self.count(x, operand[0])
        return operand, amax

    def count(self, x: torch.Tensor, data: torch.Tensor) -> None:
        self.before += int(x.count_nonzero())
        self.after += int((data.view(torch.uint8) & 0x7F).count_nonzero())

    @property
    def share(self) -> float:
        return 1 - self.after / self.before if self.before else 0.0


@dataclass
class ForwardError:
    input: Underflow
    weight: Underflow
    signal: float = 0.0
    noise: float = 0.0
    kl: float = 0.0

    def add(self, out: torch.Tensor, exact: torch.Tensor, g: torch.Tensor, tokens: int) -> None:
        """Add a batch's float8 output, beside the exact one and its gradient. All three are [rows, features]."""
        difference = out.float() - exact
        self.signal += exact.square().sum().item()
        self.noise += difference.square().sum().item()
        self.kl += difference.mul_(g).sum(1).square().sum().item() / 2 / tokens

    def linear(self, spec: Spec, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Compute `F.linear` in float8, and count what the casts of its operands flush to zero."""
        x, weight = x.to(weight.dtype), weight.detach().contiguous()
        if x.numel():
            self.input.cast(x.reshape(-1, x.shape[-1]), spec, None, past.INPUT)
            self.weight.cast(weight, spec, None, past.WEIGHT)
        return float8_linear(x, weight, bias, spec)

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return math.inf
        return -math.inf if not self.signal else 10 * math.log10(self.signal / self.noise)


class LayerErrors:
    """One layer's errors, for each forward GEMM that is tried and each format of its output gradient."""

    def __init__(self, module: nn.Module, tried: Sequence[LinearGemms], arch: str, emulated: bool) -> None:
        self.module: Any = module
        self.is_own_experts = not (isinstance(module, nn.Linear | Conv1D) or is_in_registry(module))
        self._arch, self._emulated = arch, emulated
        self._fused = fused_expert_gemms(arch_named(arch)) if is_in_registry(module) else None
        self._forward = {self._forward_key(x): ForwardError(Underflow(), Underflow()) for x in tried if x.forward}
        self.gradient = {gemm: Underflow() for gemm in map(_backward_gemm, tried) if gemm}
        self.is_reached = False
        self._histories: dict[tuple[bool, LinearGemms], torch.Tensor] = {}

    def _forward_key(self, gemms: LinearGemms) -> LinearGemms:
        """Keep what the output depends on: the forward GEMM, and whether experts are fused, which scales by expert."""
        return gemms if gemms == self._fused else LinearGemms(gemms.forward)

    def forward_error(self, gemms: LinearGemms) -> ForwardError | None:
        return self._forward[self._forward_key(gemms)] if gemms.forward else None

    def gradient_underflow(self, gemms: LinearGemms) -> float | None:
        backward = _backward_gemm(gemms)
        return self.gradient[backward].share if backward else None

    def add_gradient(self, dy: torch.Tensor) -> None:
        self.is_reached = True
        for gemm, underflow in self.gradient.items():
            spec, history = self._spec(LinearGemms(gemm), is_forward=False, device=dy.device)
            _, amax = underflow.cast(dy, spec, history, past.GRADIENT)
            past.remember(history, (None, None, amax))

    def add_forward(self, inputs: Sequence[torch.Tensor], g: torch.Tensor, tokens: int) -> None:
        """Add a batch's forward errors. `g` is the output gradient for the sampled labels, `tokens` in all batches."""
        if self.is_own_experts:
            return self._add_forward_of_own_experts(inputs, g, tokens)
        module, is_experts = self.module, is_in_registry(self.module)
        is_transposed = module.is_transposed if is_experts else isinstance(module, Conv1D)
        weights = [(x.mT if is_transposed else x).detach().flatten(0, -2).contiguous() for x in weights_of(module)]
        x, *routing = inputs
        x = x.to(weights[0].dtype)
        exact = (module.forward(x, *routing) if is_experts else F.linear(x, weights[0])).float()
        for gemms, error in self._forward.items():
            spec, history = self._spec(gemms, is_forward=True, device=x.device)
            x8, x_amax = error.input.cast(x, spec, history, past.INPUT)
            if gemms == self._fused:
                for stack in weights_of(module):
                    error.weight.count(stack, stacks.cast(stack.detach(), x8[0].dtype, Layouts(True, False))[0])
            else:
                for weight in weights:
                    w8, w_amax = error.weight.cast(weight, spec, history, past.WEIGHT)
                past.remember(history, (x_amax, w_amax, None))
            if is_experts:
                out = experts_gemm(module, spec, x, routing[0], routing[1], adapters={})
            else:
                assert spec.forward
                out = scaled_gemm(x8, w8, spec.forward, spec, len(x), x.dtype, None, spec.fast_accumulation)
            error.add(out[:, : exact.shape[1]], exact, g, tokens)

    def _add_forward_of_own_experts(self, inputs: Sequence[Any], g: torch.Tensor, tokens: int) -> None:
        """Run the model's own code as it is, and again with each of its matmuls in float8."""
        exact = self.module.forward(*inputs).float().reshape(g.shape)
        for gemms, error in self._forward.items():
            spec, _ = self._spec(gemms, is_forward=True, device=g.device)
            with WeightMatmuls(weights_of(self.module), functools.partial(error.linear, spec)):
                out = self.module.forward(*inputs)
            error.add(out.reshape(g.shape), exact, g, tokens)

    def _spec(self, gemms: LinearGemms, is_forward: bool, device: torch.device) -> tuple[Spec, torch.Tensor | None]:
        spec, key = make_spec(self._arch, self._emulated, gemms), (is_forward, gemms)
        if spec.is_delayed and key not in self._histories:
            self._histories[key] = past.placed(None, device, self._emulated)
        return spec, self._histories.get(key)


def measure_layers(
    check_inputs: CheckInputs, tried: Mapping[str, Sequence[LinearGemms]]
) -> tuple[Reference, dict[str, LayerErrors]]:
    """Measure the GEMMs in `tried` for each layer. The same passes record the unconverted model's reference."""
    model, target = check_inputs.model, check_inputs.job.request.target
    errors = {
        name: LayerErrors(model.get_submodule(name), gemms, target.arch.name, target.emulated)
        for name, gemms in tried.items()
    }
    reference, taps = Reference(check_inputs, check_inputs.batches), _Taps(model.device)
    generator = torch.Generator(model.device).manual_seed(check_inputs.job.config.seed)
    with contextlib.ExitStack() as hooks:
        for layer in errors.values():
            hooks.enter_context(taps.attach(layer))
        for batch in check_inputs.batches:
            logits, targets, _ = check_inputs.loss.predict(batch)
            loss = reference.add(logits, targets)
            drawn = torch.multinomial(logits.detach().float().softmax(1), 1, generator=generator)[:, 0]
            taps.on_gradient = lambda layer, inputs, g: layer.add_forward(inputs, g, reference.labelled)
            drawn_loss = F.cross_entropy(logits.float(), drawn, reduction="sum")
            torch.autograd.grad(drawn_loss, taps.anchor, retain_graph=True, allow_unused=True)
            taps.on_gradient = lambda layer, _, dy: layer.add_gradient(dy)
            loss.backward()
    reference.take_gradients()
    return reference, errors


def _backward_gemm(gemms: LinearGemms) -> GemmConfig | None:
    return gemms.grad_input or gemms.grad_weight


class _Taps:
    """Calls `on_gradient` with each layer's inputs and its output's gradient, as [tokens, features]."""

    def __init__(self, device: torch.device) -> None:
        # Every tap depends on it, so its gradient takes a backward pass through them all, and through no weight.
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        self.on_gradient: Callable[[LayerErrors, Sequence[torch.Tensor], torch.Tensor], None]

    def attach(self, layer: LayerErrors) -> Any:
        def tap(_module: nn.Module, args: Any, kwargs: Any, y: torch.Tensor) -> torch.Tensor:
            if not y.numel():
                return y
            given = (*args, *kwargs.values())
            # A model's own experts take their arguments in any shape, and some that are not tensors.
            others = {index: x for index, x in enumerate(given) if not isinstance(x, torch.Tensor)}
            inputs = [x.detach() for x in given if isinstance(x, torch.Tensor)]
            inputs = inputs if layer.is_own_experts else [x.reshape(-1, x.shape[-1]) for x in inputs]
            return _Tap.apply(y, self.anchor, functools.partial(self._pass_on, layer, others), *inputs)

        return layer.module.register_forward_hook(tap, with_kwargs=True)

    def _pass_on(
        self, layer: LayerErrors, others: Mapping[int, Any], tensors: Sequence[torch.Tensor], gradient: torch.Tensor
    ) -> None:
        inputs = list(tensors)
        for index, value in others.items():
            inputs.insert(index, value)
        self.on_gradient(layer, inputs, gradient.reshape(-1, gradient.shape[-1]))


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, _anchor: torch.Tensor, call: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        ctx.call = call
        return y.clone()  # The model may change the output in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.call(ctx.saved_tensors, gradient)
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
