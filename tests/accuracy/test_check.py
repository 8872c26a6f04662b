import copy
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8cli
from fp8cli.accuracy.budget import Option, fewest_steps, steps_by_price
from fp8cli.accuracy.compare import Divergence
from fp8cli.plans.recipes import GemmConfig, LinearGemms
from tests.support import read_run, save_folder, small_model, sqnr, write_jsonl, write_records
from tests.training.test_tasks import DATA, tiny

PROSE = " ".join(" ".join(topics.values()).split())
LICENSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWWISE = GemmConfig("rowwise", ("float8_e4m3fn",) * 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_folder(small_model(initializer_range=0.15, intermediate_size=250), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("prose") / "prose.txt"
    path.write_text(PROSE[:60000])
    return path


def check(fp8, *arguments):
    return json.loads(fp8("check", *arguments, "--json").stdout, parse_constant=pytest.fail)


def kl_of(model, ids, **options):
    with torch.no_grad():
        exact = model(ids).logits[:, :-1].log_softmax(-1)
        fp8cli.convert(model, **options)
        actual = model(ids).logits[:, :-1].log_softmax(-1)
    fp8cli.revert(model)
    return F.kl_div(actual.flatten(0, 1), exact.flatten(0, 1), log_target=True, reduction="batchmean").item()


def rows_of(name, text, rows, width):
    return torch.tensor(AutoTokenizer.from_pretrained(name)(text[:20000]).input_ids[: rows * width]).view(rows, width)


def test_the_figures_are_those_that_a_user_would_compute(fp8, folder, tmp_path):
    report = check(fp8, folder, "--data", write_jsonl(tmp_path / "one.jsonl", [PROSE[:63]]), "--recipe", "tensorwise")
    (result,) = report["recipes"]
    ids = torch.tensor([[*AutoTokenizer.from_pretrained(folder)(PROSE[:63]).input_ids, 256]])
    exact = AutoModelForCausalLM.from_pretrained(folder)
    model, name, seen = copy.deepcopy(exact), "model.layers.1.mlp.down_proj", {}
    exact.get_submodule(name).register_forward_hook(lambda _, x, y: seen.update(x=x[0].detach(), y=y))
    fp8cli.convert(model, recipe="tensorwise")
    losses = [each(ids, labels=ids).loss for each in (exact, model)]
    gradients = [
        torch.autograd.grad(loss, each.parameters()) for loss, each in zip(losses, (exact, model), strict=True)
    ]
    whole = [torch.cat([part.flatten() for part in gradient]) for gradient in gradients]

    assert (report["schema"], report["emulated"], report["data"]["labelled"], report["plan"]) == (1, True, 63, None)
    assert (report["loss"], result["loss"]) == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert result["loss_change"] == pytest.approx(result["loss"] / report["loss"] - 1)
    assert result["gradient_cosine"] == pytest.approx(F.cosine_similarity(*whole, dim=0).item(), abs=2e-3)
    layer = next(layer for layer in result["layers"] if layer["name"] == name)
    assert layer["sqnr_db"] == pytest.approx(sqnr(model.get_submodule(name)(seen["x"]), seen["y"]), abs=0.05)
    flushed = (seen["x"].abs() * 448 / seen["x"].abs().max() <= 2**-10).float().mean().item()
    assert layer["underflow"]["input"] == pytest.approx(flushed, abs=1e-4) and flushed > 0
    assert result["kl"] == pytest.approx(kl_of(exact, ids, recipe="tensorwise"), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "blocks"), [("auto", ["blockwise"]), ("mi355x", ["mxfp8"]), ("mi300x", [])])
def test_each_recipe_of_the_target_is_measured_and_the_layers_add_up(fp8, folder, prose, arch, blocks):
    report = check(fp8, folder, "--data", prose, "--arch", arch, "--sample-tokens", 512)
    results = {result["recipe"]: result for result in report["recipes"]}
    assert list(results) == ["tensorwise", "delayed", "rowwise-forward", "rowwise", "rowwise-hp-wgrad", *blocks]
    assert results["delayed"]["note"] is None and results["delayed"]["kl"] != results["tensorwise"]["kl"]
    for result in results.values():
        shares = [layer["kl"] for layer in result["layers"]]
        assert len(shares) == 15 and shares == sorted(shares, reverse=True)
        assert [layer["name"] for layer in result["layers"] if not layer["in_plan"]] == ["lm_head"]
        in_plan = sum(layer["kl"] for layer in result["layers"] if layer["in_plan"])
        assert in_plan == pytest.approx(result["kl"], rel=0.25) and 0.9 < result["gradient_cosine"] < 1


def test_a_bf16_forward_is_checked_as_it_would_run(fp8, folder, prose):
    result = fp8("check", folder, "--data", prose, "--forward", "bf16", "--recipe", "rowwise", "--sample-tokens", 256)
    assert re.search(r"rowwise +\+0.00% +0.0000 ±0.0000 +0.9\d+ +67%", result.stdout)


def test_one_batch_gives_delayed_scaling_no_history_and_it_says_so(fp8, folder, prose):
    text = fp8("check", folder, "--data", prose, "--sample-tokens", 64)
    assert "delayed: One batch gives it no history" in text.stdout and "figures are rough" in text.stderr


@pytest.fixture(scope="module")
def outlier(tmp_path_factory):
    """One row of one weight dwarfs the others, and nothing reads its output. The folder's name is markup."""
    model = small_model(initializer_range=0.15)
    model.model.layers[1].mlp.up_proj.weight.data[0] *= 3e6
    model.model.layers[1].mlp.gate_proj.weight.data[0] = 0
    return save_folder(model, tmp_path_factory.mktemp("outlier") / "<img src=x onerror=alert(1)>[red]")


@pytest.mark.slow
def test_a_layer_that_one_scale_ruins_is_flagged_and_given_a_finer_one(fp8, outlier, prose):
    report = check(fp8, outlier, "--data", prose, "--sample-tokens", 256)
    flagged = {x["recipe"]: [layer for layer in x["layers"] if layer["flagged"]] for x in report["recipes"]}
    assert flagged["tensorwise"][0]["name"] == "model.layers.1.mlp.up_proj"
    assert "of its weight is rounded to zero" in flagged["tensorwise"][0]["reason"]
    assert "model.layers.1.mlp.up_proj" not in [layer["name"] for layer in flagged["rowwise"]]
    check(fp8, outlier, "--data", prose, "--recipe", "tensorwise", "--max-kl", 0.06, "--save-plan", "plan.yaml")
    layers = yaml.safe_load(Path("plan.yaml").read_text())["layers"]
    changed = {layer["name"]: layer["reason"] for layer in layers[:-1] if layer["reason"] != "fits"}
    # At these sizes the down projections are predicted faster in bf16, so that change comes free.
    free = {f"model.layers.{block}.mlp.down_proj": "fits; forward stays in bf16" for block in range(2)}
    assert changed == {"model.layers.1.mlp.up_proj": "fits; forward is rowwise", **free}


@pytest.mark.slow
def test_the_page_holds_every_layer_as_text_and_fetches_nothing(fp8, outlier, prose):
    shown = fp8(
        "check", outlier, "--data", prose, "--recipe", "tensorwise", "--max-kl", 0.06, "--html", "new/page.html"
    )
    assert outlier.name in shown.stdout and "Flagged   model.layers.1.mlp.up_proj under tensorwise" in shown.stdout
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(Path("new/page.html").read_text())
    assert not [tag for tag, values in tags if tag in ("script", "img", "link") or {"src", "href"} & values.keys()]
    assert f"What float8 costs {outlier}" in texts and "plan within budget" in texts
    cells = {values["title"].split("\n")[0]: values for _, values in tags if "cell" in values.get("class", "")}
    assert len(cells) == 15 and cells["model.layers.1.mlp.up_proj"]["style"].startswith("--kl:1.0;")
    assert cells["model.layers.0.mlp.up_proj"]["class"] == "cell" != cells["model.layers.1.mlp.up_proj"]["class"]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5, 3])
def test_a_plan_within_a_budget_holds_on_other_text_and_trains(fp8, folder, prose, share):
    model, unseen = AutoModelForCausalLM.from_pretrained(folder), rows_of(folder, LICENSE, 16, 64)
    budget = share * kl_of(model, unseen)
    plan = check(
        fp8, folder, "--data", prose, "--recipe", "rowwise-forward", "--max-kl", budget, "--save-plan", "p.yaml"
    )["plan"]
    assert (
        plan["held_out"]["kl"] <= budget
        and share * budget / 4 <= share * kl_of(model, unseen, plan="p.yaml") <= share * budget
    )
    assert plan["forward"]["bf16"] in {0: [15], 0.5: range(2, 15), 3: [1]}[share]
    applied = fp8cli.convert(model, "p.yaml")
    assert all(layer.products.grad_input and layer.products.grad_weight for layer in applied.layers)
    assert (applied.coverage, applied.options.arch) == (plan["coverage"], "sm90")
    if share == 0.5:
        (again,) = check(fp8, folder, "--data", prose, "--plan", "p.yaml")["recipes"]
        assert again["recipe"] == "saved plan" and again["kl"] == pytest.approx(plan["kl"], rel=0.2)
        fp8("train", folder, "--data", prose, "--plan", "p.yaml", "--steps", 1, "-o", "run")
        assert read_run(Path("run"))[0]["fp8_layers"] == 15


def test_the_search_buys_the_cheapest_accuracy_and_trusts_only_measurements():
    def ways(kl, seconds):
        return [Option(LinearGemms(ROWWISE), 0, kl), Option(LinearGemms(), seconds, 0)]

    steps = steps_by_price({"dear": ways(4, 40), "cheap": ways(2, 1), "middle": ways(3, 6), "idle": ways(0, 1)})
    assert [step.layer for step in steps] == ["cheap", "middle", "dear", "idle"]
    for real, expected in (([9, 7, 4, 0, 0], 2), ([90, 70, 40, 0, 0], 3), ([3, 2, 1, 0, 0], 0), ([9, 7, 4.9, 0, 0], 3)):
        taken, _ = fewest_steps(steps, 6.5, 9, lambda some, real=real: Divergence(real[len(some)], 0.1))
        assert len(taken) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task"), [("t5", "seq2seq"), ("bert", "mlm"), ("bert", "classification")])
def test_other_tasks(fp8, tmp_path, kind, task):
    tiny(kind, tmp_path / "model")
    data = write_records(tmp_path / "data.jsonl", DATA[task])
    report = check(fp8, "model", "--data", data, "--recipe", "rowwise", "--max-kl", 1)
    assert report["task"] == task and 0.9 < report["recipes"][0]["gradient_cosine"] < 1
    assert report["recipes"][0]["layers"] and report["plan"]["held_out"]["kl"] < 1


def test_only_answers_count_and_a_large_file_is_not_read_to_its_end(fp8, chat_folder, chats, tmp_path):
    (tmp_path / "large.jsonl").write_text(chats.read_text() * 200 + "not JSON\n")
    data = check(fp8, chat_folder, "--data", "large.jsonl", "--recipe", "tensorwise", "--sample-tokens", 200)["data"]
    assert 200 <= data["tokens"] < 330 and data["labelled"] < data["tokens"] / 2


def test_mistakes_show_before_any_measuring(fails, folder, prose, tmp_path):
    start = ["check", folder, "--data", prose]
    (tmp_path / "mine.yaml").write_text("mine")
    assert "--data" in fails("check", folder, code=2)
    assert "needs a budget" in fails(*start, "--save-plan", "plan.yaml", code=2)
    assert "at least 0" in fails(*start, "--max-kl", -1, code=2)
    assert "is a folder" in fails(*start, "--html", tmp_path, code=2)
    assert "same file" in fails(*start, "--max-kl", 1, "--html", "x", "--save-plan", "./x", code=2)
    assert "--overwrite" in fails(*start, "--max-kl", 1, "--save-plan", "mine.yaml")
    assert "Cannot write" in fails(*start, "--html", "mine.yaml/page.html")
    assert "nothing to check" in fails(*start, "--recipe", "bf16", code=2)
    assert "nothing to check" in fails(*start, "--exclude", "*")
    assert "It can run: tensorwise" in fails(*start, "--recipe", "mxfp8")
    assert "fills only one" in fails(
        "check", folder, "--data", write_jsonl(tmp_path / "a.jsonl", ["Hi."]), "--max-kl", 1
    )
    assert (tmp_path / "mine.yaml").read_text() == "mine"


def test_a_model_that_is_not_finite_is_named_as_the_cause(fails, folder, prose, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data[3] = torch.nan
    model.save_pretrained(shutil.copytree(folder, tmp_path / "broken"))
    assert "even without float8" in fails("check", "broken", "--data", prose)


@pytest.mark.gpu
def test_on_a_gpu_a_model_too_small_to_pay_is_measured_all_the_same(fp8, folder, prose):
    result = fp8("check", folder, "--data", prose, "--sample-tokens", 2048, "--max-kl", 0.01, "--json")
    report = json.loads(result.stdout)
    assert "as if that had been given" in result.stderr and not report["emulated"] and len(report["recipes"]) >= 5
    for each in report["recipes"]:
        assert sum(x["kl"] for x in each["layers"] if x["in_plan"]) == pytest.approx(each["kl"], rel=0.3)
    assert 0.005 < report["plan"]["held_out"]["kl"] <= 0.01


@pytest.mark.hub
def test_smollm2_keeps_most_of_its_flops_within_half_of_tensorwises_kl(fp8, prose):
    budget = ["--max-kl", 0.014, "--save-plan", "plan.yaml"]
    report = check(fp8, SMOLLM2, "--data", prose, "--recipe", "rowwise-forward", "--sample-tokens", 512, *budget)
    assert report["recipes"][0]["kl"] > 0.018 and report["plan"]["coverage"] >= 0.8
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    assert kl_of(model, rows_of(SMOLLM2, LICENSE, 6, 256), plan="plan.yaml") <= 0.014


@pytest.mark.hub
def test_gpt2s_head_is_flagged_under_rowwise(fp8, prose):
    (result,) = check(fp8, "openai-community/gpt2", "--data", prose, "--recipe", "rowwise", "--sample-tokens", 256)[
        "recipes"
    ]
    assert [layer["name"] for layer in result["layers"] if layer["flagged"]] == ["lm_head"]
    assert result["layers"][0]["kl"] > 0.3 > 5 * result["kl"]
