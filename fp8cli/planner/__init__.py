"""Decides what happens to each matrix product of a model, and why."""
