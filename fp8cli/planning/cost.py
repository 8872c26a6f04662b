"""Estimates the time and memory of a training step from shapes and a card's datasheet.

The constants describe an H100 and are applied to every card; docs/performance.md says how far to trust them.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from fp8cli.hardware.scalings import multiple_of
from fp8cli.hardware.target import Target
from fp8cli.kernels.layouts import padded
from fp8cli.planning.layers import Layer
from fp8cli.planning.options import PlanOptions
from fp8cli.planning.plan import Prediction
from fp8cli.planning.recipes import Product, Products

# Shares of the datasheet's rates that real kernels reach.
BF16_EFFICIENCY = 0.70
FLOAT8_EFFICIENCY = 0.64
ATTENTION_EFFICIENCY = 0.35
BANDWIDTH_EFFICIENCY = 0.86
GEMM_LATENCY = 5e-6
CAST_LATENCY = 5e-6
# Each scaling's GEMM rate beside tensorwise's, forward and backward. MX is taken to be as fast, unmeasured.
RELATIVE_RATES = {"rowwise": (1.0, 0.94), "blockwise": (0.82, 0.89)}

# Keyed by --compile. Norms, activations and residuals, for each element that enters or leaves a linear:
ELEMENTWISE_BYTES = {True: 7.0, False: 26.0}
SAVED_BYTES = {True: 0.0, False: 1.0}
# The host's time to launch one layer's share of a step. A step takes the longer of the host's and the GPU's.
HOST_SECONDS = {True: 400e-6, False: 660e-6}
FLOAT8_HOST_SECONDS = {True: 490e-6, False: 710e-6}  # on top, for a float8 layer
# Another framework's loop waits for the GPU in every step, so the host cannot launch a forward pass ahead of it.
FRAMEWORK_HOST_FACTOR = {True: 1.0, False: 1.2}

OPTIMIZER_BYTES = 16  # a parameter: AdamW reads four values and writes three, and the norm reads one
DEFAULT_SEQUENCE = 2048
GIB = 2**30

BF16 = Products()


def config_value(model: nn.Module, *names: str) -> int | None:
    """The first of these that the model's text config has as a positive whole number."""
    config: Any = getattr(model, "config", None)
    for name in names:
        try:
            value = getattr(config.get_text_config(), name)
        except Exception:  # no config, no such setting, or one that differs by layer
            continue
        if type(value) is int and value > 0:
            return value
    return None


def context_limit(model: nn.Module) -> int | None:
    return config_value(model, "max_position_embeddings", "max_seq_len", "max_target_positions")


def default_sequence(model: nn.Module) -> int:
    return min(DEFAULT_SEQUENCE, context_limit(model) or DEFAULT_SEQUENCE)


def _sharing_cast(layer: Layer, products: Products, compiled: bool) -> int:
    """Compiled, siblings share one cast of their input, unless each goes by a history of its own."""
    is_delayed = any(product and product.scaling == "delayed" for product in products)
    return layer.sharing_input if compiled and not is_delayed else 1


class CostModel:
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        target: Target,
        options: PlanOptions,
        in_framework: bool = False,
    ) -> None:
        """`in_framework` is for someone else's training loop, which has its own loss."""
        self.in_framework, self.arch, card = in_framework, target.arch, target.card
        self.layers, self.options, self.tokens = layers, options, options.tokens
        self.bf16_rate = card.bf16_tflops * 1e12 * BF16_EFFICIENCY
        self.float8_rate = (card.float8_tflops or card.bf16_tflops) * 1e12 * FLOAT8_EFFICIENCY
        self.bandwidth = card.bandwidth_tbs * 1e12 * BANDWIDTH_EFFICIENCY

        self.parameters = sum(p.numel() for p in model.parameters())
        if options.lora:
            self.trained = sum(options.lora * (x.in_features + x.out_features) for x in layers if x.kind != "head")
        else:
            self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)

        self.depth = config_value(model, "num_hidden_layers") or 1
        self.width = config_value(model, "hidden_size") or 0
        heads = config_value(model, "num_attention_heads") or 0
        attended = heads * (config_value(model, "head_dim") or self.width // max(heads, 1))
        # Causal: half of two products forward, and two and a half times that backward.
        forward_flops = 2 * self.tokens * min(self.tokens, default_sequence(model)) * attended * self.depth
        passes = 4.5 if options.activation_checkpointing else 3.5
        self.attention_seconds = passes * forward_flops / (card.bf16_tflops * 1e12 * ATTENTION_EFFICIENCY)

    def layer_speedup(self, layer: Layer, products: Products, *, padding: bool = True) -> float:
        """Of the layer's own GPU time, casts included."""
        compiled = self.options.compile
        return self._layer_seconds(layer, BF16, compiled) / self._layer_seconds(layer, products, compiled, padding)

    def layer_seconds(self, layer: Layer, products: Products) -> float:
        return self._layer_seconds(layer, products, self.options.compile)

    def predict(self, chosen: Sequence[Products]) -> Prediction:
        """`chosen` has an entry for each layer."""
        plain, compiled = [BF16] * len(chosen), self.options.compile
        seconds = self._step_seconds(chosen, compiled)
        total = in_float8 = 0.0
        for layer, products in zip(self.layers, chosen, strict=True):
            for product in products if self._trains(layer) else products[:2]:
                total += layer.weights * layer.token_share
                in_float8 += layer.weights * layer.token_share if product else 0
        return Prediction(
            coverage=round(in_float8 / total, 4) if total else 0.0,
            speedup=round(self._step_seconds(plain, True) / seconds, 3),
            float8_gain=round(self._step_seconds(plain, compiled) / seconds, 3),
            memory_gib=round(self._peak_bytes(chosen) / GIB, 2),
            bf16_memory_gib=round(self._peak_bytes(plain) / GIB, 2),
        )

    def _trains(self, layer: Layer) -> bool:
        return layer.trainable and not self.options.lora

    def _forward_passes(self, layer: Layer) -> int:
        return 2 if self.options.activation_checkpointing and layer.kind != "head" else 1

    def _elements(self, layer: Layer) -> tuple[float, float]:
        """Of the layer's input and output. Stacked experts count as that many matrices."""
        rows = self.tokens * layer.token_share * layer.weights / max(layer.in_features * layer.out_features, 1)
        return rows * layer.in_features, rows * layer.out_features

    def _layer_seconds(self, layer: Layer, products: Products, compiled: bool, padding: bool = True) -> float:
        inputs, outputs = self._elements(layer)
        flops = 2 * self.tokens * layer.token_share * layer.weights
        forward, grad_input, grad_weight = products if self._trains(layer) else products._replace(grad_weight=None)
        passes = self._forward_passes(layer)

        def product(float8: Product | None, read: float, written: float, is_backward: bool = True) -> float:
            if float8 is None:
                return GEMM_LATENCY + max(flops / self.bf16_rate, 2 * (read + written) / self.bandwidth)
            traffic, work, multiple = read + 2 * written, flops, multiple_of(self.arch, float8.scaling)
            if padding and (misfits := layer.misfits(multiple)):
                traffic += written * 4  # cutting the padding off copies the result
                work *= math.prod(padded(size, multiple) / size for size in misfits.values())
            rate = self.float8_rate * RELATIVE_RATES.get(float8.scaling, (1, 1))[is_backward]
            return GEMM_LATENCY + max(work / rate, traffic / self.bandwidth)

        def cast(elements: float, straight: Product | None, transposed: Product | None, is_weight: bool) -> float:
            scalings = [use.scaling for use in (straight, transposed) if use]
            # Compiled, maxima of rows mostly come from the kernel that made the tensor.
            fused = compiled and not is_weight and not (transposed and transposed.scaling == "rowwise")
            kernels = {"maxima" if scaling in ("tensorwise", "rowwise") else scaling for scaling in scalings}
            reads = len(kernels) + ("maxima" in kernels) * (0.25 if fused else 1)
            return len(kernels) * CAST_LATENCY + elements * (2 * reads + len(scalings)) / self.bandwidth

        seconds = passes * product(forward, inputs + layer.weights, outputs, is_backward=False)
        seconds += product(grad_input, outputs + layer.weights, inputs)
        if self._trains(layer):
            seconds += product(grad_weight, inputs + outputs, layer.weights)
        seconds += passes * cast(inputs, forward, grad_weight, False) / _sharing_cast(layer, products, compiled)
        seconds += passes * cast(layer.weights, forward, grad_input, True)
        # The fused loss writes its gradient in float8 to begin with, if that serves both products.
        if layer.kind != "head" or self.in_framework or products.grad_input != products.grad_weight:
            seconds += cast(outputs, grad_input, grad_weight, False)
        return seconds

    def _step_seconds(self, chosen: Sequence[Products], compiled: bool) -> float:
        gpu = GEMM_LATENCY + self.attention_seconds + self.trained * OPTIMIZER_BYTES / self.bandwidth
        host = 0.0
        for layer, products in zip(self.layers, chosen, strict=True):
            inputs, outputs = self._elements(layer)
            passes = self._forward_passes(layer)
            # The loss reads the logits twice and writes their gradient.
            traffic = 6 * outputs if layer.kind == "head" else (inputs + outputs) * ELEMENTWISE_BYTES[compiled]
            share = (passes + 2) / 3
            gpu += self._layer_seconds(layer, products, compiled) + share * traffic / self.bandwidth
            host += share * (HOST_SECONDS[compiled] + FLOAT8_HOST_SECONDS[compiled] * any(products))
        return max(gpu, host * (FRAMEWORK_HOST_FACTOR[compiled] if self.in_framework else 1))

    def _peak_bytes(self, chosen: Sequence[Products]) -> float:
        """For one micro-batch a step, in bf16. Activations are freed as the gradients appear."""
        compiled = self.options.compile
        blocks = head = 0.0
        for layer, products in zip(self.layers, chosen, strict=True):
            inputs, outputs = self._elements(layer)
            saved = 2 * outputs + (layer.weights if products.grad_input else 0)
            if layer.kind == "head":
                head += saved + 2 * layer.weights * self._trains(layer)
                continue
            if products.grad_weight and self._trains(layer):
                saved += inputs / _sharing_cast(layer, products, compiled)
            else:
                saved += 2 * inputs / layer.sharing_input
            blocks += saved + (inputs + outputs) * SAVED_BYTES[compiled]
        one_block = blocks / self.depth
        if self.options.activation_checkpointing:
            blocks = 2 * self.tokens * self.width * self.depth
        return 2 * self.parameters + 4 * self.trained + max(blocks + head, 2 * self.trained + one_block)
