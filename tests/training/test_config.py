import pytest

from fp8cli import Fp8Error
from fp8cli.training.config import merge_settings, read_config_file

REQUIRED = {"model": "m", "data": "d.txt"}


def test_yaml_takes_the_flags_as_keys_and_flags_win(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "model: m\ndata: d.txt\nlr: 2e-4\nseq-len: 64\nbatch_size: 2\nepochs: 3\nbetas: [0.8, 0.9]\nhead: fp8"
    )
    config, planning = merge_settings(read_config_file(path), {"steps": 5, "batch_size": 8, "arch": "h100", "lr": None})
    assert (config.lr, config.seq_len, config.batch_size, config.betas) == (2e-4, 64, 8, (0.8, 0.9))
    assert (config.steps, config.epochs) == (5, None)
    assert planning == {"arch": "h100", "head": "fp8"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch-sise: 2", "unknown key 'batch-sise'. Did you mean 'batch-size'"),
        ("lr: 1\nlr: 2", "line 2: 'lr' is given twice"),
        ("seq-len: 1\nseq_len: 2", "twice"),
        ("- lr", "top level"),
        ("lr: [", "line 1"),
        ("lr: fast", "--lr must be a number"),
        ("lr: .nan", "--lr must be a number"),
        ("steps: 2.5", "--steps must be a whole number"),
        ("steps: true", "--steps must be a whole number"),
        ("steps: 0", "--steps must be at least 1"),
        ("steps: 1\nepochs: 1", "not both"),
        ("warmup: 100", "share of the steps"),
        ("betas: [0.9]", "takes 2 values"),
        ("betas: [0.9, 1]", "below 1"),
        ("global_batch_size: 6", "multiple of --batch-size 4"),
    ],
)
def test_wrong_settings(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(Fp8Error, match=message):
        merge_settings(read_config_file(tmp_path / "run.yaml"), REQUIRED)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("cosine", [0.5, 1, 0.775, 0.325, 0.1]), ("linear", [0.5, 1, 0.7, 0.4, 0.1]), ("constant", [0.5, 1, 1, 1, 1])],
)
def test_warm_up_and_decay(schedule, rates):
    config, _ = merge_settings(REQUIRED, {"lr": 1, "warmup": 0.4, "schedule": schedule})
    assert [config.lr_at(step, 5) for step in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize("warmup", [0, 0.03, 1])
def test_a_single_step_has_the_full_rate(warmup):
    assert merge_settings(REQUIRED, {"lr": 1, "warmup": warmup})[0].lr_at(1, 1) == 1
