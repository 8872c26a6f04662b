"""Collects evidence around transformers' Trainer, in the processes that a framework's own command starts."""

import wrapt


def with_evidence(train, trainer, args, kwargs):
    from evidence import evidence

    with evidence(trainer.model) as facts:
        result = train(*args, **kwargs)
        facts["trainer"] = type(trainer).__name__
        facts["losses"] = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return result


@wrapt.when_imported("transformers.trainer")
def watch(module):
    wrapt.wrap_function_wrapper(module, "Trainer.train", with_evidence)


def on_the_cpu(check, arguments, args, kwargs):
    arguments.use_cpu = True
    return check(*args, **kwargs)


@wrapt.when_imported("transformers.training_args")
def allow_bf16(module):
    """Without a GPU, Trainer accepts bf16 only with `use_cpu`, for which axolotl's config has no key."""
    wrapt.wrap_function_wrapper(module, "TrainingArguments.__post_init__", on_the_cpu)
