"""The public Python API. `options` are the planning flags as keywords; see docs/python.md."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fp8cli.conversion.apply import apply_plan, revert
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.float8.linear import Float8Layer
from fp8cli.float8.log_probs import token_scores
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import load_model
from fp8cli.planner.planner import PlanRequest, Purpose, make_plan, resolve_request
from fp8cli.plans.plan import PLAN_FILE, Plan

__all__ = ["Float8Layer", "Plan", "convert", "load", "plan", "revert", "token_scores"]


def plan(model: nn.Module, **options: Any) -> Plan:
    """Return what `convert` would do to the model, without changing it. The model may be on the meta device."""
    return make_plan(_checked(model), _request(options, "inspect"))


def convert(model: nn.Module, plan: Plan | str | os.PathLike[str] | None = None, **options: Any) -> Plan:
    """Convert the model in place, by `plan` (a Plan or its file) or by `options`, and return the plan applied.

    Parameters, state-dict keys, ties and hooks all stay, so an optimizer made earlier still works.
    """
    applied = make_plan(_checked(model), _request({**options, "plan": plan}, "convert"))
    apply_plan(model, applied)
    return applied


def load(
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    trust_remote_code: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Load a folder written by `fp8 convert` or `fp8 train` onto the CPU, and convert it by the folder's plan."""
    path = os.fspath(folder)
    if options.get("plan") is None and not Path(path, PLAN_FILE).is_file():
        raise Fp8Error(f"{path} has no {PLAN_FILE}. Make such a folder with fp8 convert, or call fp8cli.convert.")
    request = _request(options, "convert", path)
    model = load_model(path, load_config(path, trust_remote_code), dtype, trust_remote_code)
    apply_plan(model, make_plan(model, request))
    return model


def _request(options: dict[str, Any], purpose: Purpose, folder: str | None = None) -> PlanRequest:
    return replace(resolve_request(options, purpose, folder), is_own_loop=True)


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not {type(model).__name__}. Load the model first.")
    return model
