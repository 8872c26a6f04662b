"""Applies a plan to a model, and proves that its float8 GEMMs ran."""
