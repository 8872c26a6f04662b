"""cuDNN's ragged attention, through the optional nvidia-cudnn-frontend. Shapes are those of `kernels.attention.varlen`.

torch's own operators for it give wrong results in torch 2.11 (pytorch#186142, pytorch#191576), so they are not used.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.kernels.attention.varlen import Scoring

# cuDNN builds a graph for each number of samples, so that number is padded with empty samples to a power of two.
_FEWEST_SAMPLES = 16
_QUERY_LIKE, _KEY_LIKE = ("q", "o", "dO", "dq"), ("k", "v", "dk", "dv")


class _GraphKey(NamedTuple):
    tokens: int
    heads: int
    size: int
    groups: int
    samples: int
    longest: int
    scoring: Scoring
    dtype: torch.dtype
    device: torch.device


@functools.cache
def _handle(device: torch.device) -> Any:
    import cudnn

    return cudnn.create_handle()


@functools.lru_cache(maxsize=256)
def _build(key: _GraphKey, is_backward: bool) -> tuple[Any, dict[str, Any]]:
    """Return a cuDNN graph, and its tensors by name. A ragged one is described as [samples, heads, longest, size]."""
    import cudnn

    tokens, heads, size, groups, samples, longest, scoring, dtype, device = key
    kinds = cudnn.data_type
    half = kinds.BFLOAT16 if dtype == torch.bfloat16 else kinds.HALF
    graph = cudnn.pygraph(
        io_data_type=half, intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT, handle=_handle(device)
    )

    def vector(length: int, kind: Any) -> Any:
        return graph.tensor(dim=(length, 1, 1, 1), stride=(1, 1, 1, 1), data_type=kind)

    named = {name: vector(samples, kinds.INT32) for name in ("seq_len_q", "seq_len_kv")}
    lengths = dict(named)

    def ragged(name: str, output: Any = None) -> Any:
        count, width = groups if name in _KEY_LIKE else heads, 1 if name == "stats" else size
        dim, stride = (samples, count, longest, width), (longest * count * width, width, count * width, 1)
        kind = kinds.FLOAT if name == "stats" else half
        if output is None:
            named[name] = graph.tensor(dim=dim, stride=stride, data_type=kind)
        else:
            named[name] = output.set_output(True).set_dim(dim).set_stride(stride).set_data_type(kind)
        named[f"{name} offsets"] = vector(samples + 1, kinds.INT64)
        named[name].set_ragged_offset(named[f"{name} offsets"])
        return named[name]

    inputs = {name: ragged(name) for name in ("q", "k", "v", *(("o", "dO", "stats") if is_backward else ()))}
    band = {"diagonal_band_right_bound": 0, "diagonal_band_left_bound": scoring.window}
    arguments = {**inputs, **lengths, **band, "attn_scale": scoring.scale, "use_padding_mask": True}
    if is_backward:
        outputs = graph.sdpa_backward(max_total_seq_len_q=tokens, max_total_seq_len_kv=tokens, **arguments)
    else:
        outputs = graph.sdpa(generate_stats=True, **arguments)
    for name, output in zip(("dq", "dk", "dv") if is_backward else ("o", "stats"), outputs, strict=True):
        ragged(name, output)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, named


def _run(cu_seqlens: torch.Tensor, longest: int, scoring: Scoring, **tensors: torch.Tensor) -> None:
    import cudnn

    query, groups = tensors["q"], tensors["k"].shape[1]
    tokens, heads, size = query.shape
    samples = max(1 << (len(cu_seqlens) - 2).bit_length(), _FEWEST_SAMPLES)
    key = _GraphKey(tokens, heads, size, groups, samples, longest, scoring, query.dtype, query.device)
    graph, named = _build(key, "dO" in tensors)
    starts = F.pad(cu_seqlens, (0, samples + 1 - len(cu_seqlens)), value=tokens)
    lengths, wide_starts = starts.diff(), starts.long()
    offsets = dict.fromkeys(_QUERY_LIKE, wide_starts * (heads * size))
    offsets |= dict.fromkeys(_KEY_LIKE, wide_starts * (groups * size)) | {"stats": wide_starts * heads}
    given = tensors | {f"{name} offsets": offsets[name] for name in tensors}
    given |= {"seq_len_q": lengths, "seq_len_kv": lengths}
    workspace = query.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
    handle = _handle(query.device)
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    pointers = {named[name]: tensor.data_ptr() for name, tensor in given.items()}
    graph.execute(pointers, workspace.data_ptr(), handle=handle)


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scoring: Scoring, longest: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output, and the log-sum-exp that `backward` needs. All tensors must be contiguous."""
    out, lse = torch.empty_like(q), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32)
    _run(cu_seqlens, longest, scoring, q=q, k=k, v=v, o=out, stats=lse)
    return out, lse


def backward(
    gradient: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    scoring: Scoring,
    longest: int,
) -> list[torch.Tensor]:
    """Return the gradients of query, key and value."""
    dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
    _run(cu_seqlens, longest, scoring, q=q, k=k, v=v, o=out, stats=lse, dO=gradient, dq=dq, dk=dk, dv=dv)
    return [dq, dk, dv]
