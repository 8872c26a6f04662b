"""Predicts how `fp8 train` packs a model's samples and whether it captures a CUDA graph, or else why not."""

from fp8cli.attention.linear import INSTALL_FLA, has_fla
from fp8cli.attention.support import has_dynamic_rope, why_not_at_length
from fp8cli.hardware.scalings import MOST_GROUPS
from fp8cli.hardware.target import Target
from fp8cli.model.dimensions import config_value, text_setting
from fp8cli.planner.runnable import runs_grouped
from fp8cli.planner.workload import Chosen, Workload
from fp8cli.plans.plan import Feature
from fp8cli.plans.savings import Savings

_HOST_READ = "reads GPU values on the host"


def packing(work: Workload) -> Feature:
    """Predict packing by cu_seqlens. The run probes the real model, and may still find that a dense mask packs it."""
    if not work.is_causal:
        return Feature(False, "it is not a causal language model")
    if reason := why_not_at_length(work.model, work.seq_len):
        return Feature(False, reason)
    if reason := work.why_no_cu_seqlens:
        return Feature(False, f"{reason}; fp8 train tries a dense mask, and else gives each sample a row")
    is_slow = any(layer.is_linear for layer in work.attention) and not has_fla()
    return Feature(True, f"its linear attention runs in plain torch until you {INSTALL_FLA}" if is_slow else None)


def cuda_graph(work: Workload, chosen: Chosen, target: Target) -> Feature:
    """Predict the graph, apart from what `why_savings_forbid` finds."""
    reason = _why_options_forbid(work) or _why_model_forbids(work) or _why_experts_forbid(work, chosen, target)
    return Feature(reason is None, reason)


def why_savings_forbid(work: Workload, savings: Savings) -> str | None:
    if savings.offloads_activations:
        return "its activations are offloaded"
    return "it recomputes dropout" if savings.checkpointed_blocks and work.has_dropout else None


def _why_options_forbid(work: Workload) -> str | None:
    if not work.is_causal:
        return "it is not a causal language model"
    if not work.can_capture:
        return "only fp8 train captures one"
    if not work.parallel_config.is_single:
        return "the step runs on several GPUs, or offloads"
    return None if work.options.compile else "--no-compile"


def _why_model_forbids(work: Workload) -> str | None:
    model = work.model
    if type(model).__module__.startswith("transformers_modules"):
        return "remote code may do different work in each step"
    if text_setting(model, "layerdrop") is not None or text_setting(model, "decoder_layerdrop") is not None:
        return "LayerDrop draws random numbers on the host"
    if has_dynamic_rope(model):
        return f"its rotary embedding {_HOST_READ}"
    if config_value(model, "num_attention_heads") and work.why_no_cu_seqlens:
        return f"it builds its own attention mask, for which transformers {_HOST_READ}"
    return None


def _why_experts_forbid(work: Workload, chosen: Chosen, target: Target) -> str | None:
    for layer in work.layers:
        if layer.own and layer.token_share == 1:  # No routing is read on the host, but no capture has been tried.
            return "its experts run in the model's own code"
        if layer.kind == "experts" or layer.token_share < 1:
            gemms = chosen[layer.name]
            # torch's bf16 grouped GEMM is one kernel only on Hopper and data-center Blackwell.
            is_native = all(gemms) or target.arch.name in ("sm90", "sm100", "sm103")
            is_grouped = layer.stack and (layer.stack.experts <= MOST_GROUPS or work.fuses_experts(gemms)) and is_native
            if not (is_grouped and (not any(gemms) or runs_grouped(gemms, target))):
                return f"it runs its experts one at a time, which {_HOST_READ}"
    return None
