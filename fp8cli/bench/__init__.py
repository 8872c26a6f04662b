"""Whole training steps, timed beside their peers."""
