"""torchtitan 0.4's trainer, which needs torch 2.15. `make test-frameworks` runs these; test_torchao.py covers 0.3."""

import re

import pytest

from tests.launching import SCRIPTS, environment_python, launch, read_evidence
from tests.support import byte_tokenizer

pytestmark = pytest.mark.frameworks


@pytest.fixture
def titan(tmp_path, data):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")

    def run(variant, processes=1, *, float8=True, code=0):
        python, folder = environment_python("torchtitan-0.4"), tmp_path / ("float8" if float8 else "plain")
        folder.mkdir()
        fp8 = [python, "-m", "fp8cli", "run", "--plugin", "torchao", "--"] if float8 else []
        torchrun = [python, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        script = [SCRIPTS / "torchtitan_trainer.py", tmp_path / "tokenizer", data, variant]
        variables = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
        return launch(folder, *fp8, *torchrun, *script, code=code, variables=variables).stderr

    return run


@pytest.mark.parametrize(("variant", "processes"), [("lora", 1), ("fsdp", 2), ("tensor", 2), ("pipeline", 2)])
def test_its_trainer_runs_in_float8(titan, tmp_path, variant, processes):
    titan(variant, processes, float8=False)
    report = titan(variant, processes)
    counts = re.findall(r"rank \d of \d: \w*Llama3Model \(torchao; .* ran in (\d+) of (\d+) layers", report)
    assert len(counts) == processes and all(ran == planned for ran, planned in counts)
    # Each of the two blocks has four linears, and there is the head. A pipeline stage has only some of them.
    assert sum(int(ran) for ran, _ in counts) == 9 * (1 if variant == "pipeline" else processes)
    # The stacked gate and up projections are one GEMM, which tensor parallelism splits.
    width, padded = (250, 256) if variant == "tensor" else (500, 512)
    assert re.search(f"feed_forward.w13 .*out_features {width} is not a multiple of 16; padded to {padded}", report)
    for rank in range(processes):
        facts, plain = (read_evidence(tmp_path / name, rank) for name in ("float8", "plain"))
        assert plain["products"] == []
        shapes = [gemm["shape"] for gemm in facts["products"]]
        assert [40, 256, padded] in shapes
        assert ([width, 48, 256] in shapes) == (variant != "lora"), "a frozen base has no weight gradient"
        assert facts["changed"] == plain["changed"] != []
        assert facts["state"] == plain["state"]
    # The last rank has the loss of a pipeline.
    assert len(facts["losses"]) == 6 and facts["losses"][-1] < facts["losses"][0] - 0.1
    assert facts["losses"] == pytest.approx(plain["losses"], rel=0.02)


def test_its_experts_are_reported_as_skipped(titan, tmp_path):
    report = titan("experts")
    assert "float8 matmuls ran in 3 of 3 layers" in report
    skipped = re.findall(r"skipped +layers.0.feed_forward.(\S+)", report)
    assert skipped == ["routed_experts.w13", "routed_experts.w2", "router.gate"]
    assert read_evidence(tmp_path / "float8")["products"]


def test_its_own_mxfp8_is_refused_before_training(titan, tmp_path):
    report = titan("mxfp8-experts", code=1)
    assert "uses torchtitan's own MXFP8 or NVFP4 layers" in report
    assert not (tmp_path / "float8" / "evidence-0.json").exists()
