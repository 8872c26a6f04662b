"""What torch's wrappers insert into module names. Covers torch 2.11 to 2.13. Imports no torch."""

# These come from activation checkpointing, torch.compile and FSDP1. Each wrapper forwards attribute look-ups.
WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")
