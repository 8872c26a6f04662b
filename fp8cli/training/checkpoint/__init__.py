"""Saves and restores a run's state."""
