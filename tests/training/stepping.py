import numpy as np

from fp8cli.data.examples import Sample
from fp8cli.planner.planner import resolve_request
from fp8cli.training.batching.batches import make_batch
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import add_adapters
from fp8cli.training.step.planning import plan_for_training
from fp8cli.training.step.stepper import Stepper


def make_stepper(model, planning=None, savings=None, **settings):
    config, request = (
        StepConfig(**{"compile": False, **settings}),
        resolve_request({"layers": "all", **(planning or {})}, "train"),
    )
    plan = plan_for_training(model, request, config)
    plan = plan if savings is None else plan.with_savings(savings)
    if config.lora:
        add_adapters(model, config)
    return Stepper(model, plan, request.target, config)


def take_steps(stepper, steps):
    return [result for batches in steps for result in stepper.step(batches, lr=3e-3)] + stepper.drain()


def batch(seed, samples=2, labelled=1.0):
    """Eight rows of 64."""
    generator = np.random.default_rng(seed)

    def sample():
        tokens = generator.integers(3, 40, 64 // samples - generator.integers(2))
        return Sample("", tokens, np.where(generator.random(len(tokens)) < labelled, tokens, -100))

    return make_batch([[sample() for _ in range(samples)] for _ in range(8)], True, (8, 64))
