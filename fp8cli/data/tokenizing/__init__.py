"""Turns examples into samples of tokens."""
