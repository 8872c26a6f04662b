"""Carries out the savings that a plan chose, and holds a run to its memory limit."""
