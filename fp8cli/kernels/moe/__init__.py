"""Casts, GEMMs and the activation for a mixture of experts, whose tokens are sorted into a group of rows each."""
