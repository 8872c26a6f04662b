"""The sweep's check of what fp8 saves: a small copy of an architecture must come out as it went in.

The copy is saved in bf16 shards, with a tensor that no class loads and with files that are not weights. It is exported,
and trained at a learning rate of 0 if it takes text. Both results must hold the same bytes. As those runs change no
weight, every parameter is then changed by hand and saved, and transformers must load the changed values.
"""

import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from shrinking import shrunken
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedTokenizerFast
from typer.testing import CliRunner

from fp8cli.cli import app
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import build_model, load_model
from fp8cli.hf.weights.files import bytes_of
from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.writer import WeightsWriter

MOST_PARAMETERS = 300e6
OTHER_FILES = ("LICENSE", "tekken.json", "preprocessor_config.json", "assets/notes.txt")


def save_small_copy(config: PreTrainedConfig, folder: Path) -> None:
    """Save the first shrunken copy that transformers can build and load again, or raise the first one's error."""
    errors = []
    # Where a model's towers do not shrink, its text model may.
    auto_classes = [None, *["AutoModelForCausalLM"] * (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)]
    for auto_class, settings in itertools.product(auto_classes, [*shrunken(config), config.to_dict()]):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            small = type(config).from_dict(settings)
            if getattr(small, "is_encoder_decoder", False) and getattr(small, "decoder_start_token_id", None) is None:
                small.decoder_start_token_id = 0
            if (
                size := build_model(small, "meta", torch.bfloat16, auto_class=auto_class).num_parameters()
            ) > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = build_model(small, "cpu", torch.bfloat16, auto_class=auto_class)
            if model.get_memory_footprint(return_buffers=False) > 3 * size:  # Some classes ignore the dtype.
                model.bfloat16()
            if not all(parameter.isfinite().all() for parameter in model.parameters()):
                raise ValueError("its initial weights are not finite")
            model.save_pretrained(folder, max_shard_size=size)  # in bytes, so about half of the model
            _, report = type(model).from_pretrained(folder, output_loading_info=True)
            if report["missing_keys"]:
                raise ValueError(f"transformers does not load its own {min(report['missing_keys'])}")
            _add_extras(folder)
            return
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors[0]


def round_trip(source: Path) -> str:
    """Raises if anything differs. Returns what was run."""
    out, data = source.with_name("out"), source.with_name("data.jsonl")
    if error := _run("export", source, "-o", out):
        raise ValueError(f"export: {error}")
    _require_same_files(source, out, "*.safetensors*")
    if _tensors(out) != _tensors(source):
        raise ValueError("the export's tensors differ")
    _require_changes_saved(source, out)

    run = source.with_name("run")
    rows = [{"prompt": "The cat sat on", "completion": " the mat."}] * 2
    is_seq2seq = json.loads((source / "config.json").read_text()).get("is_encoder_decoder")
    data.write_text("".join(json.dumps(row if is_seq2seq else {"text": "".join(row.values())}) + "\n" for row in rows))
    flags = ["--data", data, "--lr", 0, "--steps", 1, "--seq-len", 32, "--batch-size", 1, "--recipe", "bf16"]
    if error := _run("train", source, "-o", run, *flags):
        if (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text():
            raise ValueError(f"train: {error}")
        return f"exported; takes no training step ({error[:150]})"
    if json.loads((run / "config.json").read_text())["architectures"] != load_config(str(source)).architectures:
        return "exported; trained with a new head"
    stored, trained = _tensors(source), _tensors(run)
    changed = {key for key in stored if stored[key] != trained.get(key)}
    # A forward pass in training mode updates running statistics, whatever the learning rate.
    if (
        changed
        and changed <= dict(build_model(load_config(str(source)), "meta", torch.bfloat16).named_buffers()).keys()
    ):
        _require_same_files(source, run, "*.safetensors")
        return f"exported and trained; the step changed {len(changed)} buffers"
    _require_same_files(source, run)
    return "exported and trained"


def _add_extras(folder: Path) -> None:
    index, last = folder / "model.safetensors.index.json", max(folder.glob("*.safetensors"))
    save_file(load_file(last) | {"extra_head.proj.weight": torch.randn(8, 8)}, last, {"format": "pt"})
    if index.exists():
        content = json.loads(index.read_text())
        content["weight_map"]["extra_head.proj.weight"] = last.name
        index.write_text(json.dumps(content))
    symbols = ["<pad>", "<mask>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"pad_token": "<pad>", "mask_token": "<mask>", "eos_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    for name in OTHER_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text('{"kept":  true}')


def _run(*arguments: Any) -> str | None:
    """Run an fp8 command, and return its error if it fails."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    return result.stderr.strip().splitlines()[-1] if result.exit_code else None


def _tensors(folder: Path) -> dict[str, Any]:
    tensors = {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}
    return {key: (x.dtype, x.shape, bytes(bytes_of(x))) for key, x in tensors.items()}


def _require_same_files(source: Path, result: Path, skipped: str | None = None) -> None:
    for path in source.rglob("*"):
        copy = result / path.relative_to(source)
        if not path.is_file() or (skipped and path.match(skipped)):
            continue
        if not (copy.exists() and copy.read_bytes() == path.read_bytes()):
            raise ValueError(f"{copy.relative_to(source.parent)} is missing, or differs")


@torch.no_grad()
def _require_changes_saved(source: Path, folder: Path) -> None:
    """`folder` has the source's config, and gets the changed weights."""
    config = load_config(str(source))
    model = load_model(str(source), config, torch.bfloat16)
    writer = WeightsWriter(Weights.of_model(str(source), config), model)
    writer.freeze_unsaved()
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.add_(torch.rand_like(parameter) + 1)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    writer.round_model()
    writer.write(folder, writer.gathered())
    loaded = dict(load_model(str(folder), config, torch.bfloat16).named_parameters(remove_duplicate=False))
    written = _tensors(folder)
    for name, parameter in model.named_parameters():
        # Some classes zero an embedding's padding row as they load, so there the file itself has to show the values.
        is_in_file = name in written and written[name][2] == bytes(bytes_of(parameter.detach()))
        if parameter.requires_grad and not (loaded[name].equal(parameter) or is_in_file):
            raise ValueError(f"the change to {name} is not saved")
    saved, stored = ({key: x[:2] for key, x in each.items()} for each in (written, _tensors(source)))
    if differing := saved.items() ^ stored.items():
        raise ValueError(f"the changed model differs in the name, dtype or shape of {min(key for key, _ in differing)}")
