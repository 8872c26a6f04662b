"""Reads files and Hub datasets as records."""
