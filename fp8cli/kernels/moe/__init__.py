"""Casts and the activation for the grouped GEMMs of a mixture of experts."""
