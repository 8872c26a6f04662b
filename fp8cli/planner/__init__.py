"""Decides what happens to each GEMM of a model, and why."""
