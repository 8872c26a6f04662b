"""The export formats: how each quantizes a weight, and what it writes in config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX

FLOAT8 = torch.float8_e4m3fn  # This serves every arch. On fnuz cards, servers convert it as they load.
BLOCK = 128

_LIMIT = torch.finfo(FLOAT8).max


class Float8Format(NamedTuple):
    scale_suffix: str
    multiple: int  # Both of a weight's sizes must be multiples of this.
    # This maps float32 rows of a weight to their float8 data, and the scales that dequantize it.
    quantize: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    describe: Callable[[list[str]], dict[str, Any]]  # This maps the ignore list to a quantization_config.
    replaces_experts: bool = False  # transformers loads experts as a class of its own, with a plain SwiGLU gate.
    claims_scale_keys: bool = False  # transformers renames every key that ends in .scale.
    freezes_buffer_dtypes: bool = False  # Once transformers has loaded it, no buffer can be given another dtype.
    takes_patterns: bool = False  # Loaders read an entry of the ignore list that starts with re: as a regex.


def _cast(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values / scale).clamp_(-_LIMIT, _LIMIT).to(FLOAT8)


def _scale_for(amax: torch.Tensor) -> torch.Tensor:
    return amax.clamp(min=SMALLEST_AMAX) / _LIMIT


def _by_row(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # transformers rounds these scales to the model's dtype, so the data is made for the rounded ones.
    scale = _scale_for(rows.abs().amax(dim=1, keepdim=True)).bfloat16()
    return _cast(rows, scale.float()), scale


def _by_block(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = rows.reshape(rows.shape[0] // BLOCK, BLOCK, rows.shape[1] // BLOCK, BLOCK)
    scale = _scale_for(blocks.abs().amax(dim=(1, 3), keepdim=True))
    return _cast(blocks, scale).reshape(rows.shape), scale[:, 0, :, 0]


def _describe_dynamic(ignored: list[str]) -> dict[str, Any]:
    float8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**float8, "strategy": "channel", "dynamic": False},
        "input_activations": {**float8, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": {"group_0": group},
    }


def _describe_block(ignored: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": ignored,
    }


FORMATS: dict[str, Float8Format | None] = {
    "bf16": None,
    "fp8-dynamic": Float8Format(
        "_scale", 1, _by_row, _describe_dynamic, freezes_buffer_dtypes=True, takes_patterns=True
    ),
    "fp8-block": Float8Format(
        "_scale_inv", BLOCK, _by_block, _describe_block, replaces_experts=True, claims_scale_keys=True
    ),
}
