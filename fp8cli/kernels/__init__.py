"""Triton kernels. NAME.py holds the plain-torch twin that defines the result of NAME_triton.py."""
