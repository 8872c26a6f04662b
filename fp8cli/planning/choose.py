"""Decides, layer by layer, what runs in float8."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.hardware.archs import MULTIPLE, Arch
from fp8cli.kernels.cast import padded
from fp8cli.planning.cost import CostModel
from fp8cli.planning.layers import Layer
from fp8cli.planning.options import PlanOptions
from fp8cli.planning.plan import LayerPlan, Products, tensorwise_products

# A predicted gain smaller than this is within the cost model's error, and not worth any loss of accuracy.
WORTHWHILE = 1.02


def layer_plan(layer: Layer, products: Products, reason: str) -> LayerPlan:
    action = "skip" if not any(products) else "pad" if layer.misfits else "convert"
    return LayerPlan(
        layer.name, layer.kind, layer.in_features, layer.out_features, not layer.misfits, action, reason, products
    )


def skipped(layer: Layer, reason: str) -> LayerPlan:
    return layer_plan(layer, Products(), reason)


def converted(layer: Layer, products: Products) -> LayerPlan:
    reason = "fits"
    if layer.misfits:
        reason = f"{_misfit(layer)}; padded to {' and '.join(str(padded(size)) for size in layer.misfits.values())}"
    return layer_plan(layer, products, reason + ("" if products.forward else "; forward stays in bf16"))


def choose(layers: Sequence[Layer], options: PlanOptions, arch: Arch, cost: CostModel, timed: bool) -> list[LayerPlan]:
    """`timed` is off under emulation, where speed means nothing and `auto` takes every layer."""
    _check_patterns(layers, options)
    if not timed:
        options = replace(options, layers="all", misfit="pad" if options.misfit == "auto" else options.misfit)
    chosen = [_choose_one(layer, options, arch, cost) for layer in layers]

    gain = cost.predict([entry.products for entry in chosen]).float8_gain
    if options.layers == "auto" and gain < WORTHWHILE:
        # Layers can win on the GPU while the step does not: a small model waits for the host to launch kernels.
        reason = f"the whole step would not gain: predicted {gain:.2f}x"
        chosen = [
            entry if entry.action == "skip" or _head_is_named(layer, options) else skipped(layer, reason)
            for layer, entry in zip(layers, chosen, strict=True)
        ]
    return chosen


def _choose_one(layer: Layer, options: PlanOptions, arch: Arch, cost: CostModel) -> LayerPlan:
    if options.recipe == "bf16" or arch.dtypes is None:
        return skipped(layer, "--recipe bf16")
    if layer.obstacle:
        return skipped(layer, layer.obstacle)
    if options.include and not any(_matches(layer, pattern) for pattern in options.include):
        return skipped(layer, "not matched by --include")
    if any(_matches(layer, pattern) for pattern in options.exclude):
        return skipped(layer, "matched by --exclude")
    if layer.kind == "head" and options.head == "bf16":
        return skipped(layer, "--head bf16")
    if layer.misfits and options.misfit == "error":
        raise Fp8Error(
            f"{layer.name or 'The layer'} does not fit {arch.name}: {_misfit(layer)}. "
            "Use --misfit pad or --misfit skip, or --exclude it."
        )
    if layer.misfits and options.misfit == "skip":
        return skipped(layer, _misfit(layer))

    # Nearly all of float8's error arises in the forward pass, and the head is where it costs most.
    products = tensorwise_products(arch.dtypes, forward=layer.kind != "head" or options.head == "fp8")
    if not _head_is_named(layer, options):
        unpadded, actual = cost.layer_speedup(layer, products, padding=False), cost.layer_speedup(layer, products)
        if options.layers == "auto" and unpadded < WORTHWHILE:
            verdict = "slower" if actual < 1 else "no faster"
            return skipped(layer, f"{verdict} in float8: predicted {actual:.2f}x")
        if options.misfit == "auto" and actual < WORTHWHILE <= unpadded:
            return skipped(layer, f"{_misfit(layer)}, and padding would not pay: predicted {actual:.2f}x")
    return converted(layer, products)


def _head_is_named(layer: Layer, options: PlanOptions) -> bool:
    return layer.kind == "head" and options.head != "auto"


def _misfit(layer: Layer) -> str:
    sizes = " and ".join(f"{name} {size}" for name, size in layer.misfits.items())
    return f"{sizes} {'is not a multiple' if len(layer.misfits) == 1 else 'are not multiples'} of {MULTIPLE}"


def _matches(layer: Layer, pattern: str) -> bool:
    """A pattern that names a module takes in everything under it."""
    return fnmatchcase(layer.name, pattern) or fnmatchcase(layer.name, f"{pattern}.*")


def _check_patterns(layers: Sequence[Layer], options: PlanOptions) -> None:
    for flag, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            if not any(_matches(layer, pattern) for layer in layers):
                hint = f"Patterns match whole names, such as '{layers[0].name}'" if layers else "The model has none"
                if any(_matches(layer, f"*{pattern}*") for layer in layers):
                    hint = f"Patterns match whole names: try '*{pattern}*'"
                raise UsageError(f"{flag} '{pattern}' matches no linear layer. {hint}.")
