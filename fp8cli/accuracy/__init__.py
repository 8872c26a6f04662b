"""`fp8 check`: what float8 costs one model in accuracy, and the fastest plan within a budget."""
