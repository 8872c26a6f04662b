"""The training run: config, data, step, optimizer and the run folder."""
