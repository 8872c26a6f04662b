"""Writes a model's folder so that no failure loses what was in it."""
