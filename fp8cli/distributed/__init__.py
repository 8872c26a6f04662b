"""Training on several ranks: launching them, their collectives on the host, DDP and FSDP2."""
