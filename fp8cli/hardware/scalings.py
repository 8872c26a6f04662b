"""The ways to scale a float8 GEMM, and the rules that each arch sets for them. Imports no torch."""

from fp8cli.hardware.archs import MULTIPLE, Arch

SCALINGS = ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")
BLOCK_SCALINGS = ("blockwise", "mxfp8")
MOST_GROUPS = 1023  # the most groups in one grouped GEMM

# On these archs the general GEMM does rowwise scaling. Elsewhere a special kernel does, which accepts fewer dtypes.
_GENERAL_ROWWISE = ("sm90", "xpu")


def scalings_of(arch: Arch) -> tuple[str, ...]:
    if arch.dtypes is None:
        return ()
    return tuple(name for name in SCALINGS if name not in BLOCK_SCALINGS or name == arch.block_scaling)


def expert_scalings(arch: Arch) -> tuple[str, ...]:
    """Return the scalings that experts can use, the grouped GEMM's first. Any other takes one GEMM per expert."""
    return tuple(dict.fromkeys((arch.grouped_scaling or "rowwise", "rowwise")))


def multiple_of(arch: Arch, scaling: str) -> int:
    """Return the multiple to which a layer's sizes and its token count are padded."""
    if scaling not in BLOCK_SCALINGS:
        return MULTIPLE
    return 32 if scaling == "mxfp8" and not arch.is_amd else 128


def size_multiples(arch: Arch, scaling: str) -> dict[str, int]:
    """Return what M, K and N must be multiples of in a GEMM [M, K] x [K, N]."""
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
    """Return why a GEMM of dtypes `a` and `b` with this scaling cannot run on `arch`, or None if it can."""
    if arch.dtypes is None:
        return f"{arch.name} has no float8 matmul"
    if scaling not in scalings_of(arch):
        return f"{arch.name} has no {scaling} matmul, only {', '.join(scalings_of(arch))}"
    for dtype in (a, b):
        if dtype not in arch.dtypes:
            return f"{arch.name} takes {' and '.join(arch.dtypes)}, not {dtype}"
    e4m3, e5m2 = arch.dtypes
    # NVIDIA rejects e5m2 x e5m2, and it is not known to work anywhere else.
    if a == b == e5m2:
        return f"{arch.name} cannot multiply {a} by {b}"
    if scaling in BLOCK_SCALINGS and e5m2 in (a, b):
        return f"a {scaling} matmul takes only {e4m3}"
    if scaling == "rowwise" and b == e5m2 and arch.name not in _GENERAL_ROWWISE:
        return f"on {arch.name}, the second operand of a rowwise matmul must be {e4m3}"
    return None


def grouped_gemm_error(arch: Arch, scaling: str, a: str, b: str) -> str | None:
    """Return why a grouped GEMM of dtypes `a` and `b` with this scaling cannot run on `arch`, or None if it can."""
    if arch.dtypes is None or arch.grouped_scaling is None:
        return f"{arch.name} has no grouped float8 GEMM"
    if scaling != arch.grouped_scaling:
        return f"the grouped GEMM of {arch.name} is {arch.grouped_scaling}, not {scaling}"
    return None if a == b == arch.dtypes[0] else f"the grouped GEMM of {arch.name} takes only {arch.dtypes[0]}"
