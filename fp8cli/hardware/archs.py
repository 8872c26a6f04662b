"""The table of GPU architectures and cards. Imports no torch."""

import re
from dataclasses import dataclass

from fp8cli.errors import UsageError, suggest

# Every scaled-mm needs K and N to be multiples of this. Block scaling needs larger multiples.
MULTIPLE = 16

OCP = ("float8_e4m3fn", "float8_e5m2")
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Arch:
    name: str
    dtypes: tuple[str, str] | None  # (e4m3, e5m2); None without a float8 GEMM
    card: str  # the card whose figures apply when only the arch is named
    fast_accumulation: bool = False
    block_scaling: str | None = None  # blockwise or mxfp8
    grouped_scaling: str | None = None  # the scaling of its grouped GEMM, if it has one
    grouped_needs_mslk: bool = False  # MSLK is a kernel library that a build of torch may lack.

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


@dataclass(frozen=True)
class Card:
    """A GPU model and its datasheet figures: dense peak rates, which real GEMMs do not reach."""

    name: str
    arch: str
    bf16_tflops: float
    float8_tflops: float | None
    memory_gb: float
    bandwidth_tbs: float


ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm80", None, "a100"),
        Arch("sm86", None, "rtx-a6000"),
        Arch("sm89", OCP, "l40s", fast_accumulation=True),
        Arch("sm90", OCP, "h100", fast_accumulation=True, block_scaling="blockwise", grouped_scaling="rowwise"),
        Arch("sm100", OCP, "b200", block_scaling="mxfp8", grouped_scaling="mxfp8", grouped_needs_mslk=True),
        Arch("sm103", OCP, "b300", block_scaling="mxfp8", grouped_scaling="mxfp8", grouped_needs_mslk=True),
        Arch("sm120", OCP, "rtx-5090", block_scaling="mxfp8"),
        Arch("gfx90a", None, "mi250x"),
        Arch("gfx942", FNUZ, "mi300x", grouped_scaling="rowwise", grouped_needs_mslk=True),
        # ROCm's grouped GEMM first took only fnuz types. torch 2.11's release notes add OCP, and the probe decides.
        Arch("gfx950", OCP, "mi355x", block_scaling="mxfp8", grouped_scaling="rowwise", grouped_needs_mslk=True),
        Arch("gfx1201", OCP, "rx-9070-xt"),
        Arch("xpu", OCP, "arc-b580"),
        # These have no figures. Predictions use those of a related card, and name that card.
        Arch("sm110", OCP, "rtx-5090", block_scaling="mxfp8"),
        Arch("sm121", OCP, "rtx-5090", block_scaling="mxfp8"),
        Arch("gfx1200", OCP, "rx-9070-xt"),
        Arch("gfx1250", OCP, "mi355x", block_scaling="mxfp8"),
    )
}

CARDS = {
    card.name: card
    for card in (
        Card("a100", "sm80", 312, None, 80, 2.04),
        Card("rtx-a6000", "sm86", 155, None, 48, 0.77),
        Card("l4", "sm89", 121, 242, 24, 0.30),
        Card("l40s", "sm89", 362, 733, 48, 0.86),
        Card("rtx-4090", "sm89", 165, 330, 24, 1.01),
        Card("h100", "sm90", 989, 1979, 80, 3.35),
        Card("h100-pcie", "sm90", 756, 1513, 80, 2.0),
        Card("h100-nvl", "sm90", 835, 1671, 94, 3.9),
        Card("h200", "sm90", 989, 1979, 141, 4.8),
        Card("b200", "sm100", 2250, 4500, 180, 8.0),
        Card("gb200", "sm100", 2500, 5000, 186, 8.0),
        Card("b300", "sm103", 2250, 4500, 288, 8.0),
        Card("rtx-5090", "sm120", 209.5, 419, 32, 1.79),
        Card("rtx-pro-6000", "sm120", 504, 1008, 96, 1.79),
        Card("mi250x", "gfx90a", 383, None, 128, 3.28),
        Card("mi300a", "gfx942", 981, 1961, 128, 5.3),
        Card("mi300x", "gfx942", 1307, 2615, 192, 5.3),
        Card("mi325x", "gfx942", 1300, 2610, 256, 6.0),
        Card("mi350x", "gfx950", 2310, 4614, 288, 8.0),
        Card("mi355x", "gfx950", 2500, 5000, 288, 8.0),
        Card("rx-9070-xt", "gfx1201", 195, 389, 16, 0.64),
        Card("r9700", "gfx1201", 191, 383, 32, 0.64),
        Card("arc-b580", "xpu", 116.5, 116.5, 12, 0.456),
        Card("arc-pro-b70", "xpu", 183.5, 183.5, 32, 0.608),
    )
}

# By arch, a pattern for the names of cards that are not in CARDS.
_OTHER_CARDS = {
    "sm80": "a30",
    "sm86": r"a10g?|a40|rtx30\d0(ti)?",
    "sm89": r"l40|rtx40\d0(ti)?|rtx6000ada",
    "sm90": "gh200|h800|h20|h100sxm|h200sxm",
    "sm103": "gb300",
    "sm110": "thor",
    "sm120": r"rtx50\d0(ti)?",
    "sm121": "gb10|dgxspark",
    "gfx90a": "mi210|mi250",
    "gfx1200": "rx9060xt",
    "gfx1201": "rx9070",
}
# Their memory in GB, by pattern. A card that is sold with two sizes has the smaller.
_OTHER_CARDS_MEMORY = {
    6: "rtx[34]050",
    8: "rtx(30|40|50)60ti|rtx[45]060|rtx5050|rtx3070(ti)?|rx9060xt",
    10: "rtx3080",
    12: "rtx3060|rtx3080ti|rtx4070(ti)?|rtx5070",
    16: "rtx[45]080|rtx5070ti|rx9070",
    24: "a30|a10g?|rtx3090(ti)?",
    48: "a40|l40|rtx6000ada",
    64: "mi210",
    80: "h800|h100sxm",
    96: "gh200|h20",
    128: "thor|gb10|dgxspark|mi250",
    141: "h200sxm",
    288: "gb300",
}
_WITHOUT_FLOAT8 = r"sm[5-7]\d|sm87|gfx90\w|gfx1[01]\d\d|mps"


def dtype_name(dtype: object) -> str:
    """Return a dtype's name without "torch.", as plans and ARCHS spell it."""
    return str(dtype).removeprefix("torch.")


def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def arch_named(name: str) -> Arch:
    """Return the entry of ARCHS. An arch newer than the table gets the OCP dtypes, for the probe to confirm."""
    if name in ARCHS:
        return ARCHS[name]
    return Arch(name, None, "a100") if re.fullmatch(_WITHOUT_FLOAT8, name) else Arch(name, OCP, "h100")


def look_up(name: str) -> tuple[Arch, Card]:
    """Return the arch and card for a value of --arch: `sm90`, `H100` and `rtx 4090` all work."""
    key = _normalized(name)
    for card in CARDS.values():
        if _normalized(card.name) == key:
            return ARCHS[card.arch], card
    key = next((arch for arch, pattern in _OTHER_CARDS.items() if re.fullmatch(pattern, key)), key)
    if key not in ARCHS and not re.fullmatch(_WITHOUT_FLOAT8, key):
        raise UsageError(f"Unknown --arch '{name}'. {suggest(key, ['auto', *ARCHS, *CARDS])}")
    arch = arch_named(key)
    return arch, CARDS[arch.card]


def named_card_memory(name: str) -> float | None:
    """Return the memory in GB of the card that a value of --arch names, or None if it names no card."""
    key = _normalized(name)
    own = (card.memory_gb for card in CARDS.values() if _normalized(card.name) == key)
    return next(own, None) or next(
        (gb for gb, pattern in _OTHER_CARDS_MEMORY.items() if re.fullmatch(pattern, key)), None
    )


def card_of_device(arch: Arch, device_name: str) -> Card:
    """Return the most specific card of this arch that the driver's name for a device mentions."""
    mentioned = [
        card
        for card in CARDS.values()
        if card.arch == arch.name and all(word in _normalized(device_name) for word in card.name.split("-"))
    ]
    return max(mentioned, key=lambda card: len(card.name), default=CARDS[arch.card])
