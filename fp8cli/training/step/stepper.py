"""One optimizer step, through accelerate. `fp8 train` runs it, and `fp8 bench` times it."""

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment
from transformers import PreTrainedModel

from fp8cli.compat.hf_models import attention_implementation
from fp8cli.conversion.apply import reverted, store_base, take_over_experts
from fp8cli.distributed.parallel import DdpModel, SingleDevice
from fp8cli.distributed.ranks import Ranks
from fp8cli.distributed.sharded import FsdpModel
from fp8cli.errors import Fp8Error
from fp8cli.hardware.target import Target
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batch
from fp8cli.training.batching.packing import Packing, keep_attention_softcap
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import plan_under_adapters
from fp8cli.training.memory.limit import hold_to_limit
from fp8cli.training.memory.tiling import tiling_unconverted
from fp8cli.training.optim.adamw import AdamW
from fp8cli.training.step.converted_model import ConvertedModel
from fp8cli.training.step.loss import make_loss
from fp8cli.training.step.passes import ForwardBackward
from fp8cli.training.step.planning import is_compiled, sequence_length
from fp8cli.training.step.results import PendingStep, ResultQueue, StepResult, Timestamp

log = logging.getLogger(__name__)


class Stepper:
    """Takes optimizer steps on a model. With several ranks, all of them call each method together.

    `parallel` places the model on its devices, `converted` applies the plan and proves that it ran, `passes` computes
    the gradients, `adamw` updates the weights, and `results` brings the loss back to the host.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        plan: Plan,
        target: Target,
        config: StepConfig,
        task: str = "causal",
        ranks: Ranks | None = None,
        resumed_packing: Packing | None = None,
    ) -> None:
        if ranks is None and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise Fp8Error("This runs in one process. Start it directly, without torchrun or accelerate launch.")
        self.model, self.config, self.ranks, self.steps_taken = model, config, ranks or Ranks(), 0
        accelerator = _make_accelerator(target)
        device, parallel = accelerator.device, plan.prediction.footprint.parallel_config
        plan = plan_under_adapters(model, plan) if config.lora else plan
        take_over_experts(model, plan)
        if config.lora_base == "fp8":
            store_base(model, plan, device)
        strategy = FsdpModel if parallel.is_sharded else SingleDevice if parallel.is_single else DdpModel
        self.parallel = strategy(model, accelerator, self.ranks, parallel)
        self.parallel.place()
        hold_to_limit(plan, device)
        keep_attention_softcap(model)
        self.own_attention = attention_implementation(model.config)  # Packing may replace it.
        with tiling_unconverted(model, plan):
            self.loss = make_loss(model, task, sequence_length(model, config), device, resumed_packing)
        self.loss.tile = plan.prediction.fit.savings.loss_tile
        self.parallel.reshard()
        if self.loss.why_not_fused:
            log.info("Using the model's own loss, not the fused one: %s.", self.loss.why_not_fused)
        self.adamw = _make_adamw(model, config, device, plan.prediction.fit.savings.host_moments)
        self.optimizer = accelerator.prepare(self.adamw)
        compiled = is_compiled(config, target)
        self.converted = ConvertedModel(self.parallel, plan, compiled, config.micro_batches > 1)
        self.passes = ForwardBackward(self.converted, self.loss, self.adamw, config)
        self.results = ResultQueue(self.loss, self.ranks, device, runs_ahead=target.gpu is not None)

    def step(self, batches: Sequence[Batch], lr: float) -> list[StepResult]:
        """Take one step on these micro-batches, and return the results known so far. `drain` gives the rest."""
        start = self.results.start_time()
        batches = [batch.to(self.parallel.device) for batch in batches]
        real = [batch for batch in batches if not batch.is_filler]
        tokens, labelled = map(int, self.ranks.total(sum(x.tokens for x in real), sum(x.labelled for x in real)))
        is_first = not self.converted.is_proven
        if is_first and self.parallel.device.type == "cuda":  # Loading must not count toward a step's peak.
            torch.cuda.reset_peak_memory_stats()
        with self.converted.proving(self.adamw) if is_first else contextlib.nullcontext():
            losses = self.passes(self.steps_taken, batches, labelled)
        values = self.results.copy_to_host(self.adamw.clip(self.config.clip, self.ranks.size), losses)
        end = Timestamp(self.parallel.device)
        pending = PendingStep(self.steps_taken + 1, batches, lr, tokens, values, self.adamw.gradient_norms, start, end)
        # The previous step is read before this update, so that a non-finite one is examined on its own weights.
        results = self.drain()
        if is_first:
            self.passes.use_spare_memory()
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        self.steps_taken += 1
        self.results.pending = pending
        return results if self.results.runs_ahead and not is_first else results + self.drain()

    def drain(self) -> list[StepResult]:
        """Wait for the result that `step` has not returned yet, if there is one."""
        return self.results.drain()

    def evaluate(self, batches: Iterable[Batch], training: bool = False) -> dict[str, float]:
        """Return the mean loss, and a classifier's accuracy, without compiling. With `training`, dropout stays on."""
        totals: dict[str, float] = defaultdict(float)
        labelled = 0
        with self.inferring(training), tiling_unconverted(self.model, self.converted.plan):
            for batch in batches:
                for name, value in self.loss.measures(batch.to(self.parallel.device)).items():
                    totals[name] += 0.0 if batch.is_filler else value.item()
                labelled += 0 if batch.is_filler else batch.labelled
        count, *sums = self.ranks.total(labelled, *totals.values())
        return {name: total / count for name, total in zip(totals, sums, strict=True)}

    @contextlib.contextmanager
    def inferring(self, training: bool = False) -> Iterator[None]:
        """Run the model eagerly and without gradients, in the memory that the CUDA graph held."""
        self.model.train(training)
        self.passes.seed_dropout(self.steps_taken, 0)
        self.passes.release_graph()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.parallel.reshard()
            self.model.train()

    @contextlib.contextmanager
    def unconverted(self) -> Iterator[None]:
        """Run the model as it would load, with no float8 and nothing fused, until the block ends."""
        with self.parallel.in_high_precision(), reverted(self.model):
            yield

    def finish(self) -> None:
        """Free the weight-cast cache and the CUDA graph, and undo the conversion."""
        self.passes.free_spare_memory()
        self.converted.revert()


def _make_accelerator(target: Target) -> Accelerator:
    """Build an Accelerator to which no accelerate config can add autocast, float8 or compilation."""
    with patch_environment(PMI_SIZE="1"):  # In a SLURM shell, accelerate would wait for the other tasks.
        accelerator = Accelerator(cpu=target.gpu is None, mixed_precision="no", dynamo_backend="no")
    accelerator.gradient_accumulation_steps = 1  # The loss is divided by tokens, not by micro-batches.
    return accelerator


def _make_adamw(model: PreTrainedModel, config: StepConfig, device: torch.device, host_share: float) -> AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim < 2]},  # Norms and biases do not decay.
    ]
    in_8_bits = config.optimizer == "adamw-8bit"
    return AdamW(
        groups, config.lr, config.betas, seed=config.seed, in_8_bits=in_8_bits, device=device, host_share=host_share
    )
