"""Causal attention and causal convolution over packed samples."""
