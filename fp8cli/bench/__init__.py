"""Times whole training steps against stock bf16 and torchao."""
