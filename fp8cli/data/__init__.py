"""Turns users' data files into rows of tokens, in memory that does not grow with the corpus."""
