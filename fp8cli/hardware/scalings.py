"""The ways to scale a float8 product, and what each arch demands of them. Imports no torch."""

from fp8cli.hardware.archs import MULTIPLE, Arch

SCALINGS = ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")
BLOCK_SCALINGS = ("blockwise", "mxfp8")
MOST_GROUPS = 1023  # in one grouped product

# Their rowwise product is the general one. Elsewhere it is a special kernel, which takes less.
_GENERAL_ROWWISE = ("sm90", "xpu")


def scalings_of(arch: Arch) -> tuple[str, ...]:
    if arch.dtypes is None:
        return ()
    return tuple(name for name in SCALINGS if name not in BLOCK_SCALINGS or name == arch.block_scaling)


def expert_scalings(arch: Arch) -> tuple[str, ...]:
    """That of the grouped product comes first. Without one, experts are multiplied one by one."""
    return tuple(dict.fromkeys((arch.grouped_scaling or "rowwise", "rowwise")))


def multiple_of(arch: Arch, scaling: str) -> int:
    """What a layer's sizes, and its tokens, are padded to."""
    if scaling not in BLOCK_SCALINGS:
        return MULTIPLE
    return 32 if scaling == "mxfp8" and not arch.is_amd else 128


def size_multiples(arch: Arch, scaling: str) -> dict[str, int]:
    """What one product [M, K] x [K, N] demands."""
    if scaling == "blockwise":
        return {"M": 4, "K": 128, "N": 128}
    if scaling == "mxfp8":
        return {"M": 32, "K": 128, "N": 32} if arch.is_amd else {"M": 1, "K": 32, "N": MULTIPLE}
    return {"M": 1, "K": MULTIPLE, "N": MULTIPLE}


def output_dtypes(arch: Arch, scaling: str) -> tuple[str, ...]:
    if scaling == "rowwise" and arch.name not in _GENERAL_ROWWISE:
        return ("bfloat16",)
    if scaling == "blockwise":
        return ("bfloat16", "float32")
    return ("bfloat16", "float16") if scaling == "mxfp8" and arch.is_amd else ("bfloat16", "float16", "float32")


def gemm_error(arch: Arch, scaling: str, a: str, b: str) -> str | None:
    """Why `a x b`, scaled so, cannot run on this arch; None if it can."""
    if arch.dtypes is None:
        return f"{arch.name} has no float8 matrix product"
    if scaling not in scalings_of(arch):
        return f"{arch.name} has no {scaling} product, only {', '.join(scalings_of(arch))}"
    for dtype in (a, b):
        if dtype not in arch.dtypes:
            return f"{arch.name} takes {' and '.join(arch.dtypes)}, not {dtype}"
    e4m3, e5m2 = arch.dtypes
    # Banned on NVIDIA, and not known to work anywhere else.
    if a == b == e5m2:
        return f"{arch.name} cannot multiply {a} by {b}"
    if scaling in BLOCK_SCALINGS and e5m2 in (a, b):
        return f"a {scaling} product takes only {e4m3}"
    if scaling == "rowwise" and b == e5m2 and arch.name not in _GENERAL_ROWWISE:
        return f"on {arch.name}, the second operand of a rowwise product must be {e4m3}"
    return None


def grouped_gemm_error(arch: Arch, scaling: str, a: str, b: str) -> str | None:
    """Why a grouped `a x b`, scaled so, cannot run on this arch; None if it can."""
    if arch.dtypes is None or arch.grouped_scaling is None:
        return f"{arch.name} has no grouped float8 GEMM"
    if scaling != arch.grouped_scaling:
        return f"the grouped GEMM of {arch.name} is {arch.grouped_scaling}, not {scaling}"
    return None if a == b == arch.dtypes[0] else f"the grouped GEMM of {arch.name} takes only {arch.dtypes[0]}"
