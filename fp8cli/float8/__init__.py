"""The float8 layers, and the conversion that applies a plan to a model."""
