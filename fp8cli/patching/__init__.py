"""Plugins: finding them, patching their targets in every process, and reporting what came of it."""
