"""Stacked experts in float8: tokens are sorted by expert, and each projection is three grouped GEMMs."""
