import pytest
import yaml

import fp8cli
from fp8cli import limits
from fp8cli.errors import UsageError
from fp8cli.plans.saved import read_plan
from fp8cli.yaml_files import read_mapping
from tests.support import small_model


def aliases(first, around, width=10, levels=9):
    """Return YAML in which each line holds `width` aliases of the line before."""
    lines = [f"a{at + 1}: &a{at + 1} " + around % ", ".join([f"*a{at}"] * width) for at in range(levels)]
    return "\n".join([f"a0: &a0 {first}", *lines])


EXPANDS = "with any aliases written out, the file passes the limit"
PAST_A_LIMIT = {
    "aliases": (aliases("x", "[%s]"), EXPANDS),
    "merges": (aliases("{x: 1}", "{<<: [%s]}"), EXPANDS),
    "aliases of a long text": (aliases("x" * 9000, "[%s]", levels=5), EXPANDS),
    "deep lists": ("a: " + "[" * 5000 + "]" * 5000, "deeper than the limit of 100"),
    "deep lists in a large file": ("a: " + "[" * 200_000, "deeper than the limit of 100"),
    "deep mappings": ("a: " + "{a: " * 5000 + "}" * 5000, "deeper than the limit of 100"),
    "deep blocks": ("- " * 5000, "deeper than the limit of 100"),
    "deep aliases": (aliases("x", "[%s]", width=1, levels=5000), "deeper than the limit of 100"),
    "a long list": ("a:\n" + "- 1\n" * 100_001, "longer than the limit of 100,000 items"),
    "a circle": ("a: &a [*a]", "names no value that is complete"),
    "a long value": ("a: " + "1:" * 10_000 + "1", "longer than the limit of 10,000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PAST_A_LIMIT)
@pytest.mark.parametrize("flag", ["--config", "--plan", "--accelerate-config"])
def test_yaml_past_a_limit_is_refused(fails, llama_folder, data, tmp_path, flag, case):
    text, message = PAST_A_LIMIT[case]
    (tmp_path / "a.yaml").write_text(text)
    error = fails("train", llama_folder, "--data", data, flag, "a.yaml", code=2)
    assert "a.yaml, line" in error and message in error


def test_a_folders_plan_and_huge_files_are_refused(fails, tmp_path):
    (tmp_path / "fp8-plan.yaml").write_text(PAST_A_LIMIT["aliases"][0])
    assert EXPANDS in fails("inspect", ".", code=2)
    with (tmp_path / "fp8-plan.yaml").open("wb") as file:
        file.truncate(10**11)
    assert "fp8-plan.yaml is larger than the limit of 50 MB" in fails("inspect", ".", code=2)
    assert "larger than the limit of 1 MB" in fails("train", "--config", "fp8-plan.yaml", code=2)


@pytest.mark.parametrize(
    "text",
    [
        "a: &rate 2.0e-5\nb: *rate\nc: &globs ['*.q', k]\nd: *globs",
        "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2}\nc: {z: 3, <<: [*b, {y: 4, w: 4}]}\n'<<': text",
        "---\na: [1, '1', 1.0, 0x10, 1_000, yes, 'yes', ~, !!str 1, 2026-03-01, .inf]\nb: |\n  caf\u00e9\n1: {}\n...\n",
        "a: " + "[" * 99 + "]" * 99,
    ],
    ids=["aliases", "merges", "scalars", "deep"],
)
def test_ordinary_yaml_reads_as_in_pyyaml(tmp_path, text):
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "a.yaml").write_text(text, encoding=encoding)
        assert read_mapping(tmp_path / "a.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize(
    "text", ["a: 2026-13-45", "a: !!bool maybe", "a: " + "9" * 5000, "[a]: 1", "<<: 1", "a: *b", "--- 1\n--- 2"]
)
def test_odd_yaml_names_its_line(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"a\.yaml, line \d"):
        read_mapping(tmp_path / "a.yaml")


@pytest.mark.slow
def test_the_limits_have_room_for_a_plan_of_ninety_thousand_layers(tmp_path, monkeypatch):
    """A plan of 3,000 layers must load under a thirtieth of the limits."""
    path = tmp_path / "plan.yaml"
    fp8cli.plan(small_model(), arch="h100", layers="all").save(path)
    head, first, *_ = path.read_text().split("- name: ")
    layers = [first.replace("0.self_attn", f"60.mlp.experts.{number}") for number in range(3000)]
    path.write_text("- name: ".join([head, *layers]))
    monkeypatch.setattr(limits, "MOST_VALUES", limits.MOST_VALUES // 30)
    assert len(read_plan(path).entries) == 3000
    assert limits.LARGEST_SETTINGS < path.stat().st_size < limits.LARGEST_PLAN // 30
