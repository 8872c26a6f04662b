"""Resolves --recipe to one that runs: by the hardware table, and on a GPU by probing it."""

import functools
import logging
from collections.abc import Iterable

from fp8cli.errors import Fp8Error
from fp8cli.float8.probe import probe, probe_experts
from fp8cli.hardware.target import Target
from fp8cli.plans.plan import LayerPlan
from fp8cli.plans.recipes import BF16, LinearGemms, Recipe, auto_order, fused_expert_gemms, make_recipe, recipes_of

log = logging.getLogger(__name__)


def failure(gemms: LinearGemms, target: Target, of_experts: bool = False) -> str | None:
    """Return why the probe fails for these GEMMs, or None if they run. Emulated GEMMs are not probed."""
    if target.emulated or not any(gemms):
        return None
    if of_experts and runs_grouped(gemms, target):
        return None
    # Fused experts cannot run one by one.
    is_grouped = gemms == fused_expert_gemms(target.arch)
    result = probe_experts(gemms, target, is_grouped) if of_experts else probe(gemms, target)
    if result.status == "unknown":
        _warn_once(f"Float8 could not be tried on this GPU ({result.detail}), so the table of archs is trusted.")
    return result.detail if result.status == "fails" else None


def runs_grouped(gemms: LinearGemms, target: Target) -> bool:
    """Return whether experts get a grouped GEMM, which some builds of torch lack."""
    if not gemms.can_be_grouped(target.arch):
        return False
    if target.emulated or not any(gemms):
        return True
    result = probe_experts(gemms, target, is_grouped=True)
    if result.status == "fails" and gemms == fused_expert_gemms(target.arch):
        _warn_once(f"The fused experts fail on this GPU ({result.detail}), so torch's slower GEMMs run them.")
    elif result.status == "fails":
        _warn_once(f"The grouped float8 matmul fails on this GPU ({result.detail}), so experts run one by one.")
    return result.status != "fails"


def runnable_recipes(target: Target) -> list[str]:
    return [name for name in recipes_of(target.arch) if not failure(make_recipe(name, target.arch).layer, target)]


def resolve_recipe(name: str, target: Target, may_use_bf16: bool) -> Recipe:
    arch = target.arch
    if name == "bf16":
        return BF16
    if name != "auto" and name not in recipes_of(arch):
        raise Fp8Error(f"{arch.name} cannot run the {name} recipe. It can run: {', '.join(recipes_of(arch))}.")
    failed = []
    for candidate in auto_order(arch) if name == "auto" else [name]:
        recipe = make_recipe(candidate, arch)
        if cause := failure(recipe.layer, target):
            failed.append(f"The {candidate} recipe fails on {_where(target)}: {cause}.")
            continue
        if failed:
            log.warning("%s Using %s instead; fp8 doctor shows more.", failed[0], candidate)
        # Some cards multiply no e5m2 by e4m3.
        return recipe._replace(head=recipe.layer) if failure(recipe.head._replace(forward=None), target) else recipe
    if name != "auto":
        raise Fp8Error(f"{failed[0]} {_remedy(target)}")
    if not may_use_bf16:
        raise Fp8Error(f"{failed[0]} So do the others. Run fp8 doctor, or use --recipe bf16.")
    log.warning("%s So do the others, and every layer stays in bf16; fp8 doctor shows more.", failed[0])
    return BF16


def require_runnable(layers: Iterable[LayerPlan], target: Target, source: str) -> None:
    """Raise unless every GEMM of a saved plan runs here. After edits, they may match no recipe."""
    for (gemms, of_experts), name in {(x.products, x.kind == "experts"): x.name for x in layers}.items():
        if cause := failure(gemms, target, of_experts):
            raise Fp8Error(f"In {source}: the matmuls of {name} fail on {_where(target)}: {cause}. {_remedy(target)}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _where(target: Target) -> str:
    return target.gpu.name if target.gpu else "the CPU"


def _remedy(target: Target) -> str:
    return f"Choose a --recipe that runs here ({', '.join([*runnable_recipes(target), 'bf16'])}), or run fp8 doctor."
