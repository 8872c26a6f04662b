"""The recipes. Each is only a preset for how the three GEMMs of a layer run. Imports no torch."""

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


class GemmConfig(NamedTuple):
    """How one float8 GEMM scales and casts its operands."""

    scaling: str
    dtypes: tuple[str, str]  # Of the first operand (the input or the output gradient), then of the second.


class LinearGemms(NamedTuple):
    """How the three GEMMs of a linear run. None means bf16."""

    forward: GemmConfig | None = None  # input x weight
    grad_input: GemmConfig | None = None  # output gradient x weight
    grad_weight: GemmConfig | None = None  # output gradient x input

    def multiple(self, arch: Arch) -> int:
        """Return the multiple that the layer's sizes are padded to."""
        return max((multiple_of(arch, gemm.scaling) for gemm in self if gemm), default=MULTIPLE)

    def can_be_grouped(self, arch: Arch) -> bool:
        if self == fused_expert_gemms(arch):
            return True
        return {gemm.scaling for gemm in self if gemm} <= {arch.grouped_scaling} and bool(arch.grouped_scaling)


class Recipe(NamedTuple):
    """A recipe's GEMMs on one arch, for each kind of layer."""

    name: str
    layer: LinearGemms
    head: LinearGemms
    experts: LinearGemms

    def gemms(self, kind: str, head_option: str) -> LinearGemms:
        """Return a kind of layer's GEMMs. Float8 errs most in the head's forward GEMM, so that needs --head fp8."""
        if kind != "head":
            return self.experts if kind == "experts" else self.layer
        return self.head if head_option == "fp8" else self.head._replace(forward=None)

    def with_forward(self, forward_option: str) -> "Recipe":
        """Return the recipe as --forward leaves it."""
        kinds = (self.layer, self.head, self.experts)
        return Recipe(self.name, *(x._replace(forward=None) for x in kinds)) if forward_option == "bf16" else self


BF16 = Recipe("bf16", LinearGemms(), LinearGemms(), LinearGemms())


def recipes_of(arch: Arch) -> list[str]:
    return [name for name, scalings in RECIPES.items() if set(scalings) <= {*scalings_of(arch), None}]


def auto_order(arch: Arch) -> list[str]:
    """Return the recipes in the order that `auto` probes them. docs/recipes.md has the reasons."""
    measured = ["rowwise-forward"] if arch.name == "sm90" else []
    return [name for name in (*measured, "tensorwise", "rowwise", "mxfp8", "blockwise") if name in recipes_of(arch)]


def make_gemm(arch: Arch, scaling: str, is_backward: bool = False) -> GemmConfig:
    """Choose a GEMM's dtypes. Under one scale a gradient needs e5m2's range; finer scales allow e4m3's extra bit."""
    assert arch.dtypes
    e4m3, e5m2 = arch.dtypes
    return GemmConfig(scaling, (e5m2 if is_backward and scaling in ("tensorwise", "delayed") else e4m3, e4m3))


def fused_gemms(arch: Arch, forward_option: str = "auto") -> set[LinearGemms]:
    """Return the GEMM configs that can be fused. The linears of a block's units share one. Intel's cards have none."""
    if arch.name == "xpu":
        return set()
    recipes = (make_recipe(name, arch) for name in FUSED_RECIPES if name in recipes_of(arch))
    return {recipe.with_forward(forward_option).layer for recipe in recipes}


def fused_expert_gemms(arch: Arch) -> LinearGemms | None:
    """Return the GEMMs of fused experts, whose kernels are written for Hopper alone."""
    if arch.name != "sm90":
        return None
    return LinearGemms(make_gemm(arch, "rowwise"), make_gemm(arch, "rowwise"), make_gemm(arch, "tensorwise", True))


def unfused_expert_gemms(gemms: LinearGemms, arch: Arch) -> LinearGemms:
    """Return the GEMMs as torch's grouped GEMM runs them. It has no tensorwise scaling, which fused experts use."""
    fused = fused_expert_gemms(arch)
    return gemms._replace(grad_weight=fused.forward) if fused and gemms.grad_weight == fused.grad_weight else gemms


def make_recipe(name: str, arch: Arch) -> Recipe:
    """Build the named recipe for an arch."""
    if name == "bf16" or arch.dtypes is None:
        return BF16
    forward, grad_input, grad_weight = RECIPES[name]
    layer = LinearGemms(
        make_gemm(arch, forward),
        make_gemm(arch, grad_input, is_backward=True),
        make_gemm(arch, grad_weight, is_backward=True) if grad_weight else None,
    )
    # The head's gradients are always tensorwise: e4m3 would flush the small probabilities of a large vocabulary.
    head_backward = make_gemm(arch, "tensorwise", is_backward=True)
    # Rowwise scales ruin some heads, such as GPT-2's, and this recipe is what `auto` takes.
    head_forward = make_gemm(arch, "tensorwise") if name == "rowwise-forward" else layer.forward
    # A grouped GEMM takes one kind of scaling, whatever the recipe.
    grouped = make_gemm(arch, expert_scalings(arch)[0])
    head, experts = LinearGemms(head_forward, head_backward, head_backward), LinearGemms(grouped, grouped, grouped)
    return Recipe(name, layer, *(x if grad_weight else x._replace(grad_weight=None) for x in (head, experts)))


def why_gathered_plain(gemms: LinearGemms) -> str | None:
    """Return why FSDP must gather a weight in high precision, or None if it can gather the float8 copies."""
    if not (gemms.forward and gemms.grad_input):
        return "a matmul reads the weight in high precision"
    others = sorted({gemms.forward.scaling, gemms.grad_input.scaling} - {"tensorwise", "rowwise"})
    return f"{others[0]} scales are made from the gathered weight" if others else None
