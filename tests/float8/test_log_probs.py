import copy

import pytest
import torch
from torch import nn

import fp8cli
from fp8cli.float8 import log_probs
from fp8cli.kernels.loss import cross_entropy
from tests.support import ScaledMmCalls, sqnr, target_for


def gradients(values, weights, head, hidden):
    return torch.autograd.grad((values * weights).sum(), [hidden, *head.parameters()])


@pytest.mark.parametrize(
    ("recipe", "softcap", "tile"),
    [("tensorwise", None, None), ("tensorwise", 4.0, 128), ("rowwise-hp-wgrad", None, None)],
)
def test_scores_and_gradients_under_any_weights_of_the_tokens(device, monkeypatch, recipe, softcap, tile):
    monkeypatch.setattr(cross_entropy, "CHUNK_ELEMENTS", 128 * 4100)
    if tile:
        monkeypatch.setattr(log_probs, "MOST_HELD_LOGITS", tile * 4100)
    plain, hidden = nn.Linear(48, 4100, device=device), (4 * torch.randn(3, 99, 48, device=device)).requires_grad_()
    model = nn.Sequential(head := copy.deepcopy(plain))
    model.get_output_embeddings = lambda: head
    fp8cli.convert(model, head="backward", **target_for(recipe, device) | {"recipe": recipe})
    targets, weights = torch.randint(4100, (3, 99), device=device), torch.randn(3, 99, device=device) * 1e-4
    targets[:, ::7] = -100

    logits = plain(hidden) * 0.5
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    exact = -nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    with ScaledMmCalls() as calls:
        scores = fp8cli.token_scores(head, hidden, targets, scale=0.5, softcap=softcap, with_metrics=True)
        actual = gradients(scores.log_probs, weights, head, hidden)
    probabilities = logits.softmax(-1)
    metrics = (torch.special.entr(probabilities).sum(-1), probabilities.square().sum(-1), logits.mean(-1))
    torch.testing.assert_close(scores[:4], (exact, *metrics), rtol=1e-4, atol=1e-4)
    assert torch.equal(scores.argmax, logits.argmax(-1)) and calls.calls
    assert min(map(sqnr, actual, gradients(exact, weights, plain, hidden))) > 20


def test_the_first_of_equal_logits_is_the_argmax():
    head = nn.Linear(16, 9000, bias=False)
    head.weight.data.zero_()[[4500, 4600, 8999]] = 1.0
    scores = fp8cli.token_scores(head, torch.ones(2, 16), torch.tensor([0, 1]), with_metrics=True)
    assert scores.argmax.tolist() == [4500, 4500]


@pytest.mark.parametrize(
    ("head", "targets", "message"),
    [(nn.Embedding(8, 16), [0, 1], "not Embedding"), (nn.Linear(16, 8), [0, 1, 2], r"one target .* not \(3,\)")],
)
def test_wrong_arguments(head, targets, message):
    with pytest.raises(fp8cli.Fp8Error, match=message):
        fp8cli.token_scores(head, torch.ones(2, 16), torch.tensor(targets))
