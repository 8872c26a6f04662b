"""Evaluation during training: the held-out loss, the best step, and answers to sample prompts."""
