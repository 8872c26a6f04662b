"""The low-rank GEMMs of LoRA adapters, for one linear or for stacked experts."""
