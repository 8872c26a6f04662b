"""Runs a Llama-like decoder block as two autograd functions around its attention, without torch.compile."""
