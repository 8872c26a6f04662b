"""Stacked experts in float8: tokens are sorted into groups, and each projection is three grouped products."""
