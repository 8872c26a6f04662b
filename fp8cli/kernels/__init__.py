"""Triton kernels. NAME.py holds the plain-torch reference implementation that defines the result of NAME_triton.py."""
