import pytest

from tests.support import course, tensors_in


def assert_same_course(folder, expected, tolerance):
    (steps, losses, norms, rates, tokens), wanted = (
        zip(*course(folder), strict=True),
        list(zip(*course(expected), strict=True)),
    )
    assert (steps, rates, tokens) == (wanted[0], wanted[3], wanted[4])
    assert losses == pytest.approx(wanted[1], rel=tolerance)
    assert norms == pytest.approx(wanted[2], rel=5 * tolerance)


def assert_same_weights(folder, expected, tolerance=1e-5):
    """By default, after a few steps in float32. AdamW gives a whole step to a gradient that is only rounding."""
    ours, theirs = tensors_in(folder), tensors_in(expected)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].shape == tensor.shape and (ours[key] - tensor).abs().median() < tolerance, key
