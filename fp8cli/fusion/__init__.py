"""Runs a whole decoder block as two autograd functions around its attention, with no compiler."""
