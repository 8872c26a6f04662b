"""Casts to float8, at each granularity of scales."""
