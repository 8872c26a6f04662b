"""Reference sums over each row of a softmax, from which trainers' metrics such as the entropy follow."""

import torch

from fp8cli.kernels.loss.cross_entropy import LogitTransform


def row_sums(logits: torch.Tensor, log_denominators: torch.Tensor, transform: LogitTransform) -> torch.Tensor:
    """Return float32 [T, 3] from the head's output [T, V]: the sums of p * log(p), of p * p and of the logits."""
    logits = transform(logits)
    log_probabilities = logits - log_denominators[:, None]
    probabilities = log_probabilities.exp()
    return torch.stack([(probabilities * log_probabilities).sum(1), probabilities.square().sum(1), logits.sum(1)], 1)
