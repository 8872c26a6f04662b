"""The recipes. Each is only a preset for how the three products of a layer run. Imports no torch."""

from typing import NamedTuple

from fp8cli.hardware.archs import MULTIPLE, Arch
from fp8cli.hardware.scalings import expert_scalings, multiple_of, scalings_of

# The scaling of forward, grad_input and grad_weight.
RECIPES: dict[str, tuple[str, str, str | None]] = {
    "tensorwise": ("tensorwise", "tensorwise", "tensorwise"),
    "delayed": ("delayed", "delayed", "delayed"),
    "rowwise-forward": ("rowwise", "tensorwise", "tensorwise"),
    "rowwise": ("rowwise", "rowwise", "rowwise"),
    "rowwise-hp-wgrad": ("rowwise", "rowwise", None),
    "blockwise": ("blockwise", "blockwise", "blockwise"),
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
}
FUSED_RECIPES = ("tensorwise", "rowwise-forward")


class Product(NamedTuple):
    scaling: str
    dtypes: tuple[str, str]  # of the first operand (input, or output gradient) and the second


class Products(NamedTuple):
    """How the three products of a linear run. None is bf16."""

    forward: Product | None = None  # input x weight
    grad_input: Product | None = None  # output gradient x weight
    grad_weight: Product | None = None  # output gradient x input

    def multiple(self, arch: Arch) -> int:
        """What the layer's sizes are padded to."""
        return max((multiple_of(arch, product.scaling) for product in self if product), default=MULTIPLE)

    def can_be_grouped(self, arch: Arch) -> bool:
        return {product.scaling for product in self if product} <= {arch.grouped_scaling} and bool(arch.grouped_scaling)


class Recipe(NamedTuple):
    name: str
    layer: Products
    head: Products
    experts: Products

    def products(self, kind: str, head_option: str) -> Products:
        """Nearly all of float8's error arises in the forward pass, and the head is where it costs most."""
        if kind != "head":
            return self.experts if kind == "experts" else self.layer
        return self.head if head_option == "fp8" else self.head._replace(forward=None)


BF16 = Recipe("bf16", Products(), Products(), Products())


def recipes_of(arch: Arch) -> list[str]:
    return [name for name, scalings in RECIPES.items() if set(scalings) <= {*scalings_of(arch), None}]


def auto_order(arch: Arch) -> list[str]:
    """`auto` takes the first that passes its probe. docs/recipes.md has the reasons."""
    measured = ["rowwise-forward"] if arch.name == "sm90" else []
    return [name for name in (*measured, "tensorwise", "rowwise", "mxfp8", "blockwise") if name in recipes_of(arch)]


def make_product(arch: Arch, scaling: str, is_backward: bool = False) -> Product:
    """Under one scale, a gradient needs e5m2's range. Finer scales leave room for e4m3's extra bit."""
    assert arch.dtypes
    e4m3, e5m2 = arch.dtypes
    return Product(scaling, (e5m2 if is_backward and scaling in ("tensorwise", "delayed") else e4m3, e4m3))


def fused_products(arch: Arch) -> set[Products]:
    """A block is fused if all its layers have the same one of these. The kernels do not run on Intel's cards."""
    if arch.name == "xpu":
        return set()
    return {make_recipe(name, arch).layer for name in FUSED_RECIPES if name in recipes_of(arch)}


def make_recipe(name: str, arch: Arch) -> Recipe:
    """The head's gradients are tensorwise in each: e4m3 would flush the small probabilities of a large vocabulary."""
    if name == "bf16" or arch.dtypes is None:
        return BF16
    forward, grad_input, grad_weight = RECIPES[name]
    layer = Products(
        make_product(arch, forward),
        make_product(arch, grad_input, is_backward=True),
        make_product(arch, grad_weight, is_backward=True) if grad_weight else None,
    )
    wide = make_product(arch, "tensorwise", is_backward=True)
    # Rowwise scales ruin some heads, such as GPT-2's, and this recipe is what `auto` takes.
    head_forward = make_product(arch, "tensorwise") if name == "rowwise-forward" else layer.forward
    # A grouped product takes one kind of scales, whatever the recipe.
    grouped = make_product(arch, expert_scalings(arch)[0])
    head, experts = Products(head_forward, wide, wide), Products(grouped, grouped, grouped)
    return Recipe(name, layer, *(x if grad_weight else x._replace(grad_weight=None) for x in (head, experts)))


def why_gathered_plain(products: Products) -> str | None:
    """None if a weight's float8 copies are all that its products read, under scales that are known before the step."""
    if not (products.forward and products.grad_input):
        return "a product reads the weight in high precision"
    others = sorted({products.forward.scaling, products.grad_input.scaling} - {"tensorwise", "rowwise"})
    return f"{others[0]} scales are made from the gathered weight" if others else None
