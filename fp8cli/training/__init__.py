"""The work of `fp8 train`. Start reading at `run.train`."""
