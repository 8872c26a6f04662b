"""Describes a model's modules: its blocks, linears, experts and head."""
