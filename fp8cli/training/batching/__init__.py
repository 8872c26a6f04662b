"""Turns rows of samples into the tensors that a model takes."""
