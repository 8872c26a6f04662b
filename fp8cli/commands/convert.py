"""`fp8 convert`: writes a model folder with its plan."""

from typing import Any

from fp8cli.commands.options import PLANNING_AND_WORKLOAD, TRUST, Model, Output, Overwrite, given, with_flags
from fp8cli.commands.output import show
from fp8cli.signals import exiting_on_sigterm


@with_flags(TRUST, PLANNING_AND_WORKLOAD)
def convert(model: Model, output: Output, overwrite: Overwrite = False, **flags: Any) -> None:
    """Write the model with an editable fp8-plan.yaml, checked by one forward and backward pass."""
    from fp8cli.commands.views.plan import show_plan
    from fp8cli.hf.convert_folder import convert_folder
    from fp8cli.plans.plan import PLAN_FILE

    trusted = bool(flags.pop("trust_remote_code"))
    with exiting_on_sigterm():
        plan = convert_folder(model, output, given(flags), overwrite=overwrite, trust_remote_code=trusted)
    show_plan(model, plan)
    show(f"Wrote     {output}; fp8 train and fp8cli.load apply the {PLAN_FILE} in it")
