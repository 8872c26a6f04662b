"""Recognises what a record's columns hold, and reads it as an example."""
