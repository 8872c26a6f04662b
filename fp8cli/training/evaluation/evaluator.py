"""Evaluates the weights as they would be saved: unconverted, and rounded to the dtypes of their files."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from fp8cli.compat.hf_models import attention_implementation
from fp8cli.training.batching.batches import Batch, Batcher
from fp8cli.training.evaluation.history import Measures
from fp8cli.training.evaluation.prompts import Prompt
from fp8cli.training.job import Job
from fp8cli.training.output.result import Output
from fp8cli.training.output.run_folder import RunFolder
from fp8cli.training.step.stepper import Stepper

MOST_NEW_TOKENS = 128


@dataclass
class Evaluator:
    job: Job
    stepper: Stepper
    output: Output
    held_out: Batcher | None
    folder: RunFolder

    def __call__(self, check_for_stop: Callable[[], None]) -> Measures:
        """Return the held-out measures, and log the answers to the prompts. Training goes on as if this had not run."""
        if not self.held_out and not self.job.prompts:
            return {}
        with self.stepper.unconverted(), self.output.rounded():
            measures = self.stepper.evaluate(self._batches(self.held_out, check_for_stop)) if self.held_out else {}
            self.folder.log_samples(list(self._samples(check_for_stop)))
        return {f"eval_{name}": value if math.isfinite(value) else None for name, value in measures.items()}

    def _batches(self, batcher: Batcher, check_for_stop: Callable[[], None]) -> Iterator[Batch]:
        for batch in batcher.batches(range(len(batcher.rows))):
            check_for_stop()
            yield batch

    def _samples(self, check_for_stop: Callable[[], None]) -> Iterator[dict[str, Any]]:
        """A sharded model runs only if all ranks run it, so then all of them answer each prompt."""
        stepper = self.stepper
        for prompt in self.job.prompts:
            check_for_stop()
            if stepper.ranks.is_main or stepper.parallel.config.is_sharded:
                yield {"step": stepper.steps_taken, "prompt": prompt.written, "answer": self._answer(prompt)}

    def _answer(self, prompt: Prompt) -> str:
        """Return the greedy answer, without the token that it stops on."""
        job, stepper, tokenizer = self.job, self.stepper, self.job.model.tokenizer
        model: Any = stepper.model
        assert job.config.seq_len
        given = 0 if job.config.task == "seq2seq" else len(prompt.tokens)
        stops = sorted({*job.model.own_stop_tokens, *job.model.stop_tokens, tokenizer.eos_token_id} - {None})
        length = min(MOST_NEW_TOKENS, job.config.seq_len - given)
        settings = GenerationConfig(
            max_new_tokens=length, do_sample=False, num_beams=1, repetition_penalty=1.0, eos_token_id=stops or None
        )
        settings.pad_token_id = next(iter(stops), None)
        ids, packed = (
            torch.tensor([prompt.tokens], device=stepper.parallel.device),
            attention_implementation(model.config),
        )
        is_synced = stepper.parallel.config.shards > 1
        try:
            # The attention for packed rows builds no mask, which a KV cache needs.
            model.set_attn_implementation(stepper.own_attention)
            with stepper.inferring():
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                answer = model.generate(**inputs, generation_config=settings, synced_gpus=is_synced)[0].tolist()
        finally:
            model.set_attn_implementation(packed)
        answer = answer[given or 1 :]  # A decoder's output begins with its start token.
        return str(tokenizer.decode(answer[:-1] if answer[-1] in stops else answer))
