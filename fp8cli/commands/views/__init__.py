"""Renders the commands' results in the terminal."""
