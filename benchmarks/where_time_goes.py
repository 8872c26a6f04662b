"""Where the GPU's time goes in a step of `fp8 bench`, by kind of kernel. Needs a GPU.

python benchmarks/where_time_goes.py 8b-8 --lora 16 --head fp8
"""

import argparse
import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from fp8cli.bench.compare import make_job
from fp8cli.bench.measure import Contender, set_up, time_contender

STEPS = 3
# The first that matches a kernel's name.
KINDS = {
    "linear attention": "^chunk_|l2norm|conv_kernel|conv_depthwise|gate_cumsum",
    "attention": "sdpa|flash|fmha|cudnn|^attention_kernel|(query|key_value)_gradient_kernel",
    "grouped GEMMs": "GroupProblemShape|(rows|weights)_gemm_kernel",
    "float8 GEMMs": "nvjet_(sm90_)?[qr][qr]|e4m3|e5m2",
    "bf16 GEMMs": "nvjet|gemm|cutlass|splitK",
    "optimizer and norm": "adam|multi_tensor|lpnorm|squares_kernel",
    "loss": "(block|row)_sums_kernel|^_(forward|backward)_kernel|^gradient_kernel",
    "the adapters' own kernels": "(shrink|outer|expand|total)_kernel",
    "activations": "swiglu|activation_|bound_kernel|^(adapted_)?gate_",
    "norms and rotation": "^norm_|rotary",
    "the experts' casts and sums": "grouped_|summed_kernel|stack_cast|by_row_kernel|gathered_",
    "other casts": "straight_kernel|gradients_kernel|transposed_kernel|cast_|amax_kernel",
    "the rest": "",
}


def kernel_milliseconds(contender: Contender) -> Counter[str]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for batches in contender.steps[:STEPS]:
            contender.step(batches)
        torch.cuda.synchronize()
    return Counter({event.key: event.device_time_total / 1e3 / STEPS for event in profiler.key_averages()})


def by_kind(kernels: Counter[str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, milliseconds in kernels.items():
        totals[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.I))] += milliseconds
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--lora", type=int)
    parser.add_argument("--head", default="auto")
    parser.add_argument("--row", default="fp8", help="of fp8 bench")
    arguments = parser.parse_args()
    contender = set_up(make_job(arguments.model, {"lora": arguments.lora}, {"head": arguments.head}, 10), arguments.row)
    print(f"{time_contender(contender)['step_ms']:7.1f} ms a step on {torch.cuda.get_device_name()}")
    for kind, milliseconds in by_kind(kernel_milliseconds(contender)).most_common():
        print(f"{milliseconds:7.1f} {kind}")


if __name__ == "__main__":
    main()
