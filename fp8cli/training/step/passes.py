"""Runs the forward and backward passes of a step's micro-batches."""

import contextlib
import functools
import logging
import zlib
from collections.abc import Sequence

import torch
from torch import nn

from fp8cli.attention.packed import guarding_sdpa
from fp8cli.compat.compiler import recompile_limit_times
from fp8cli.float8.weight_cache import WeightCastCache
from fp8cli.model.experts import weights_of
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batch
from fp8cli.training.config import StepConfig
from fp8cli.training.memory.limit import spare_bytes
from fp8cli.training.optim.adamw import AdamW
from fp8cli.training.step.converted_model import ConvertedModel
from fp8cli.training.step.cuda_graph import CudaGraphRunner
from fp8cli.training.step.embedding import with_row_gradients
from fp8cli.training.step.loss import Loss, forward_replaced

log = logging.getLogger(__name__)


class ForwardBackward:
    """Computes a step's gradients, with a weight-cast cache and a CUDA graph where the plan and memory allow."""

    def __init__(self, converted: ConvertedModel, loss: Loss, adamw: AdamW, config: StepConfig) -> None:
        self._converted, self._loss, self._adamw, self._config = converted, loss, adamw, config
        self._parallel = converted.parallel
        self._cast_cache = WeightCastCache()
        self.cuda_graph: CudaGraphRunner | None = None
        self._embedding = loss.model.get_input_embeddings()
        self._row_gradients = with_row_gradients(self._embedding) if self._parallel.config.is_single else None

    def __call__(self, step: int, batches: Sequence[Batch], labelled: int) -> list[torch.Tensor]:
        """Accumulate the gradients, and return each micro-batch's loss, divided by the step's `labelled` tokens."""
        self.seed_dropout(step, 0)
        run = functools.partial(self._run, step)
        return self.cuda_graph(run, batches) if self.cuda_graph else run(batches, labelled)

    def seed_dropout(self, step: int, micro_batch: int) -> None:
        """Seed by step and global micro-batch, so that no RNG state is saved and the number of ranks is irrelevant."""
        ranks = self._parallel.ranks
        seed = zlib.crc32(f"dropout {self._config.seed} {step}".encode(), micro_batch * ranks.size + ranks.rank)
        torch.default_generator.manual_seed(seed)
        if self._parallel.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def use_spare_memory(self) -> None:
        """Turn on the cache and the graph that the plan predicts, if the first step has really left room for them."""
        model, device, plan = self._parallel.model, self._parallel.device, self._converted.plan
        if self._parallel.config.is_sharded:  # FSDP2 frees the weights after each use.
            return
        spare = spare_bytes(device) - self._adamw.bytes_to_allocate()
        weights = weights_to_cache(model, plan, self._config.micro_batches, spare)
        self._cast_cache = WeightCastCache(weights)
        if not self._may_capture:
            return
        log_no_cuda_graph = functools.partial(_log_no_cuda_graph, plan)
        if spare <= 0:
            log_no_cuda_graph("too little memory is free")
        elif plan.prediction.fit.savings.checkpointed_blocks and _has_drawn_random_numbers():
            log_no_cuda_graph("it recomputes dropout")
        else:
            self.cuda_graph = CudaGraphRunner(self._adamw.parameters(), self._config.micro_batches, log_no_cuda_graph)

    def release_graph(self) -> None:
        if self.cuda_graph:
            self.cuda_graph.release()

    def free_spare_memory(self) -> None:
        self._cast_cache, self.cuda_graph = WeightCastCache(), None

    @property
    def _may_capture(self) -> bool:
        return self._parallel.device.type == "cuda" and self._converted.plan.prediction.uses_cuda_graph

    def _run(self, step: int, batches: Sequence[Batch], labelled: int | torch.Tensor) -> list[torch.Tensor]:
        """Run the passes. A CUDA graph captures this function, and then skips its Python in later steps."""

        def scaled_loss(batch: Batch) -> torch.Tensor:
            with forward_replaced(self._embedding, self._row_gradients):
                return self._loss(batch) * 0.0 if batch.is_filler else self._loss(batch) / labelled

        losses = []
        # This also drops the casts of a capture that failed, whose kernels never ran.
        self._cast_cache.forget(self._adamw.parameters())
        sdpa = guarding_sdpa(self._loss.model, self._parallel.device)
        # A gradient that is summed over ranks or micro-batches has another norm than any GEMM saw.
        has_one_pass = self._parallel.config.is_single and self._config.micro_batches == 1
        norms = self._adamw.known_norms.recording() if has_one_pass else contextlib.nullcontext()
        with recompile_limit_times(self._converted.block_variants), self._cast_cache.in_use(), sdpa, norms:
            for index, batch in enumerate(batches):
                if index and not self._may_capture:  # Seeding cannot be captured.
                    self.seed_dropout(step, index)
                forward = functools.partial(scaled_loss, batch)
                losses.append(self._parallel.run_pass(forward, index == 0, index == len(batches) - 1, batch.is_filler))
        return losses


def weights_to_cache(model: nn.Module, plan: Plan, micro_batches: int, spare: int) -> list[nn.Parameter]:
    """Return the weights whose casts would be reused, if they fit: frozen ones, and all under gradient accumulation."""
    layers = [model.get_submodule(layer.name) for layer in plan.float8_layers]
    weights = [x for layer in layers for x in weights_of(layer) if micro_batches > 1 or not x.requires_grad]
    return weights if 0 < plan.prediction.cast_cache_bytes <= spare else []


def _has_drawn_random_numbers() -> bool:
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset() > 0  # Seeding resets the offset.


def _log_no_cuda_graph(plan: Plan, reason: str) -> None:
    level = logging.WARNING if plan.prediction.waits_for_host else logging.DEBUG
    log.log(level, "Steps do not run as a CUDA graph, so this model runs slower than predicted: %s.", reason)
