"""The slow imports of a rank, done once for all that are forked."""

import gc
import importlib

from fp8cli import cli

cli._set_up_libraries(debug=False, trust_remote_code=False)  # they read their settings as they are imported
for name in (
    "tests.distributed.on_ranks",
    "fp8cli.commands.views.dry_run",
    "fp8cli.commands.views.training",
    "fp8cli.distributed.launch",
    "peft",
    "pydantic.type_adapter",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
# The first lookup compiles the patterns of every architecture.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()  # a collection in a rank would copy every page
