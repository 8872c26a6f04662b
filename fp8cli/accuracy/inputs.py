"""Loads the model and the batches to measure on. Data is read as `fp8 train` reads it."""

import contextlib
import datetime
import logging
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from fp8cli.data.rows import shuffled
from fp8cli.errors import Fp8Error
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import build_model, load_with_head
from fp8cli.model.dimensions import context_limit
from fp8cli.planner.planner import PlanRequest
from fp8cli.training.batching.batches import Batch, Batcher
from fp8cli.training.batching.packing import Packing
from fp8cli.training.config import TrainConfig
from fp8cli.training.job import Job, prepare
from fp8cli.training.step.loss import Loss, make_loss
from fp8cli.training.step.planning import training_dtype

log = logging.getLogger(__name__)


ON_CPU, ON_GPU = (256, 1024), (1024, 16384)  # the default --seq-len and --sample-tokens
# The sample is drawn from this many times its tokens, at the start of the data.
POOL = 100
LEAST_HELD_OUT = 2048  # tokens; they cost only forward passes


@dataclass(frozen=True)
class CheckInputs:
    job: Job
    model: PreTrainedModel
    loss: Loss
    batches: list[Batch]
    held_out: list[Batch]  # other rows of the same data, if they were asked for


def read_data(
    config: TrainConfig, request: PlanRequest, tokens: int | None, resources: contextlib.ExitStack
) -> tuple[Job, int]:
    """Return the job with its data read, and the number of tokens that a sample is to have."""
    seq_len, default_tokens = ON_GPU if request.target.gpu else ON_CPU
    if not config.seq_len:
        trusted = config.trust_remote_code
        limit = context_limit(build_model(load_config(config.model, trusted), "meta", torch.bfloat16, trusted))
        config = replace(config, seq_len=seq_len if not limit or limit > seq_len + 2 else None)
    tokens = tokens or default_tokens
    return prepare(config, request, datetime.datetime.now(), resources, token_limit=POOL * tokens), tokens


def load_inputs(job: Job, tokens: int, with_held_out: bool) -> CheckInputs:
    config, target = job.config, job.request.target
    assert config.seq_len
    torch.manual_seed(config.seed)
    dtype = training_dtype(target)
    model, new = load_with_head(config.model, job.model.config, dtype, config.trust_remote_code, job.model.auto_class)
    if new:
        log.warning("The head is untrained (%s is random), so loss and KL say little. Go by the cosine.", new[0])
    model.to(target.device)
    loss = make_loss(model, config.task, config.seq_len)
    model.eval()
    batcher = job.batcher(job.corpus, can_pack=loss.packing is not Packing.NONE)
    rows = len(batcher.rows)
    if with_held_out and rows < 2:
        raise Fp8Error("--max-kl tests its plan on other rows, and this data fills only one. Give more data.")
    ways = 2 if with_held_out else 1
    batches = _draw(batcher, range(0, rows, ways), tokens, config.seed)
    held_out = _draw(batcher, range(1, rows, ways), max(tokens, LEAST_HELD_OUT), config.seed) if with_held_out else []
    return CheckInputs(job, model, loss, *([batch.to(target.device) for batch in some] for some in (batches, held_out)))


def _draw(batcher: Batcher, positions: range, tokens: int, seed: int) -> list[Batch]:
    """Return batches of rows, taken in a seeded order until they hold `tokens` tokens."""
    order, total = [], 0
    for position in positions:
        order.append(shuffled(position, len(batcher.rows), f"check {seed}"))
        total += sum(len(sample.tokens) for sample in batcher.rows[order[-1]])
        if total >= tokens:
            break
    return list(batcher.batches(order, seed))
