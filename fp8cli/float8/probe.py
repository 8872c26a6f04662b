"""Probes a layer's float8 GEMMs on the local device, since no version number tells whether they run correctly."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.compat.torch_ops import default_torch_state
from fp8cli.errors import caused_by, first_line
from fp8cli.float8.amax_history import placed
from fp8cli.float8.experts.fused import fused_experts
from fp8cli.float8.experts.projection import project
from fp8cli.float8.experts.routing import route
from fp8cli.float8.experts.weights import StackedProjection
from fp8cli.float8.linear import float8_linear
from fp8cli.float8.observers import unobserved
from fp8cli.float8.spec import Spec, make_spec
from fp8cli.hardware.target import Gpu, Target
from fp8cli.model.activations import Gate
from fp8cli.plans.recipes import LinearGemms, fused_expert_gemms

log = logging.getLogger(__name__)

# No size is a multiple of 512, which would hide misread block scales. The token count needs padding.
TOKENS, IN_FEATURES, OUT_FEATURES = 201, 384, 640
# The signal-to-noise ratio is about 24 dB after rounding to e5m2, and under 10 dB with a misplaced scale.
MIN_DECIBELS = 20.0


class Probe(NamedTuple):
    status: str  # passes, fails, or unknown when the device can run nothing at the moment
    detail: str


def probe_device(gpu: Gpu) -> torch.device:
    # Follow LOCAL_RANK: until a framework sets the current GPU, every rank would allocate on GPU 0.
    rank = os.environ.get("LOCAL_RANK", "")
    has_local_gpu = gpu.device_type == "cuda" and rank.isdigit() and int(rank) < torch.cuda.device_count()
    return torch.device("cuda", int(rank)) if has_local_gpu else torch.device(gpu.device_type)


def probe(gemms: LinearGemms, target: Target) -> Probe:
    """Run a small linear forward and backward, and compare its results with float32."""
    return _probe_or_unknown(_linear, make_spec(target.arch.name, target.emulated, gemms), target)


def probe_experts(gemms: LinearGemms, target: Target, is_grouped: bool) -> Probe:
    """Probe three experts: fused, or one projection as a grouped GEMM or as one GEMM per expert."""
    spec = make_spec(target.arch.name, target.emulated, gemms)
    layer = _fused_experts if gemms == fused_expert_gemms(target.arch) else _experts
    return _probe_or_unknown(layer, spec._replace(is_grouped=is_grouped), target)


def _linear(x: torch.Tensor, weight: torch.Tensor, spec: Spec | None, history: torch.Tensor | None) -> torch.Tensor:
    return x @ weight.t() if spec is None else float8_linear(x, weight, None, spec, history)


def _three_experts(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a stack, and each token's expert: the first gets more than a band of tokens, and the second none."""
    return torch.stack([weight, -weight, weight.flip(0) / 2]), torch.arange(len(x), device=x.device) % 3 // 2 * 2


def _fused_experts(x: torch.Tensor, weight: torch.Tensor, spec: Spec | None, _history: None) -> torch.Tensor:
    """Without a spec, run the reference kernels: two projections in a row round too much to compare with float32."""
    stack, chosen = _three_experts(x, weight / 256)
    groups, layers = route(chosen[:, None], len(stack)), (stack, stack[:, : OUT_FEATURES // 2].mT)
    arguments = (groups.tokens >= 0, list(map(StackedProjection, layers)), groups, Gate(), spec or Spec("sm90", True))
    return F.pad(fused_experts(x, *arguments, is_transposed=False), (0, OUT_FEATURES - IN_FEATURES))


def _experts(x: torch.Tensor, weight: torch.Tensor, spec: Spec | None, _history: None) -> torch.Tensor:
    stack, chosen = _three_experts(x, weight)
    if spec is None:
        return torch.where(chosen[:, None] == 0, x @ stack[0].t(), x @ stack[2].t())
    return project(x, stack, route(chosen[:, None], len(stack)), spec, gathers=True, sums=True)


def _probe_or_unknown(layer: Callable[..., torch.Tensor], spec: Spec, target: Target) -> Probe:
    try:
        return _probe(layer, spec, probe_device(target.gpu) if target.gpu else target.device)
    except Exception as error:
        return Probe("unknown", first_line(error))


@functools.cache
def _probe(layer: Callable[..., torch.Tensor], spec: Spec, device: torch.device) -> Probe:
    """Compare `layer` with `spec` and without. Failures unrelated to float8 raise, so that they are not cached."""

    def results(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, *args: Any) -> list[torch.Tensor]:
        y = layer(x.requires_grad_(), weight.requires_grad_(), *args)
        return [result.detach().cpu().float() for result in (y, *torch.autograd.grad(y, (x, weight), dy))]

    with isolated_torch_state(device):
        generator = torch.Generator().manual_seed(0)
        shapes = ((TOKENS, IN_FEATURES), (OUT_FEATURES, IN_FEATURES), (TOKENS, OUT_FEATURES))
        x, weight, dy = (_uneven_randn(shape, generator) for shape in shapes)
        expected = results(x, weight, dy, None, None)
        x, weight, dy = (tensor.detach().to(device, torch.bfloat16) for tensor in (x, weight, dy))
        try:
            history = placed(None, device, spec.emulated) if spec.is_delayed else None
            for _ in range(2 if spec.is_delayed else 1):
                actual = results(x, weight, dy, spec, history)
        except Exception as error:
            if caused_by(error, torch.OutOfMemoryError):
                raise
            log.debug("The probe failed", exc_info=True)
            return Probe("fails", first_line(error))
    ratios = [want.norm() / (got - want).norm() for got, want in zip(actual, expected, strict=True)]
    decibels = (20 * torch.stack(ratios).log10()).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    worst = decibels.min().item()
    if worst < MIN_DECIBELS:
        gemm = LinearGemms._fields[int(decibels.argmin())]
        return Probe("fails", f"its {gemm} matmul gives wrong numbers ({worst:.0f} dB against float32)")
    return Probe("passes", f"{worst:.0f} dB against float32")


@contextlib.contextmanager
def isolated_torch_state(device: torch.device) -> Iterator[None]:
    """Suspend the observers, dispatch modes, autocast and no-grad modes that the calling script may have set."""
    with unobserved(), default_torch_state(device):
        yield


def _uneven_randn(shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    """Return random values whose size varies by row, column and block, so that a misplaced scale shows."""
    rows, cols = (torch.arange(size, device="cpu") for size in shape)
    size = 2.0 ** ((rows % 3 + rows // 128)[:, None] / 2 + (cols % 2 + cols // 32 % 3 + cols // 128 % 3) / 2)
    return (torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) * size).bfloat16().float()
