"""Fused units: small parts of a block, such as its MLP, that run in our kernels while the block's own forward runs.

`tracing` records a block's ops, `units` recognise theirs by the values that they compute, and `program` skips those ops
at run time and calls the units in their place. `fuse` applies that to a model.
"""
