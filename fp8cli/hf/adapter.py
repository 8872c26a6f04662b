"""Reads a LoRA adapter folder, to merge it or to go on training it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.peft_experts import expert_factors
from fp8cli.errors import Fp8Error, first_and_count, first_line
from fp8cli.hf.loading import load_tokenizer
from fp8cli.hf.weights.files import ADAPTER_CONFIG, ADAPTER_TOKEN_ROWS, ADAPTER_WEIGHTS
from fp8cli.hf.weights.fingerprints import BASE_CHECKSUMS
from fp8cli.hf.weights.reader import Weights
from fp8cli.limits import read_json
from fp8cli.model.experts import stack_of
from fp8cli.model.layers import embedding_and_head

USE_PEFT = "Merge it with peft's merge_and_unload, save the result, and export that"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_MAGNITUDE = re.compile(r"(.+)\.lora_magnitude_vector(?:\.weight)?")
_DUPLICATE = re.compile(r"\.(modules_to_save|original_module)\.")
_WRAPPERS = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)")
# With any of these, merging takes more than LoRA's B @ A and DoRA's magnitudes.
_VARIANTS = (
    *("use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "monteclora_config", "kasa_config"),
)


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.settings: dict[str, Any] = dict(read_json(folder / ADAPTER_CONFIG))
        except (ValueError, TypeError) as error:
            raise Fp8Error(f"{folder / ADAPTER_CONFIG} is broken ({first_line(error)}). Restore it.") from error
        self._require_plain_lora()
        self.weights = Weights(str(folder), {}, {ADAPTER_WEIGHTS: folder / ADAPTER_WEIGHTS})
        self.metadata = self.weights.files[ADAPTER_WEIGHTS].metadata
        self.factors: dict[str, dict[str, str]] = defaultdict(dict)  # by the weight's name, the keys of A and B
        self.replacements: dict[str, str] = {}  # by name, the keys of tensors that were trained whole
        self.magnitudes: dict[str, str] = {}  # by the weight's name, the key of DoRA's norm for each output
        self.experts: dict[str, int] = {}  # by the name of a stacked weight, its number of matrices
        self.rows: dict[str, tuple[list[int], str]] = {}  # by the weight's name, trained tokens and their rows' key
        # With the embeddings, peft also saves its wrappers' insides: the trained copy again, and the unused original.
        self.keys = [key for key in self.weights.shapes if not _DUPLICATE.search(key)]
        for key in self.keys:
            name = key.removeprefix(_PREFIX)
            if match := _FACTOR.fullmatch(name):
                self.factors[f"{match[1]}.weight"][match[2]] = key
            elif match := _MAGNITUDE.fullmatch(name):
                self.magnitudes[f"{match[1]}.weight"] = key
            elif name.endswith(f".{ADAPTER_TOKEN_ROWS}"):
                module = name.removesuffix(f".{ADAPTER_TOKEN_ROWS}")
                self.rows[f"{module}.weight"] = self._trained_tokens(module, key), key
            else:
                self.replacements[_WRAPPERS.sub("", name)] = key
        if self.settings.get("use_dora") and self.magnitudes.keys() != self.factors.keys():
            raise Fp8Error(f"The adapter in {folder} is set to use_dora, and lacks DoRA's magnitudes. Restore it.")

    @property
    def base(self) -> str:
        return str(self.settings.get("base_model_name_or_path"))

    @property
    def row_keys(self) -> set[str]:
        return {key for _, key in self.rows.values()}

    @property
    def names(self) -> set[str]:
        """The model's names for the tensors that the adapter changes."""
        return {*self.factors, *self.replacements, *self.rows}

    def difference(self, checksums: Mapping[str, int]) -> str | None:
        """Say how a base differs from the one that the adapter records. A copy may lack a tied head, for example."""
        try:
            recorded = dict(json.loads(self.metadata[BASE_CHECKSUMS]))
        except (ValueError, TypeError, RecursionError):
            return "the adapter's record of it is damaged"
        shared = sorted(checksums.keys() & recorded.keys())
        if changed := [key for key in shared if checksums[key] != recorded[key]]:
            return f"the values of {first_and_count(changed)} differ"
        return "most of its tensors have other names" if 2 * len(shared) < min(len(checksums), len(recorded)) else None

    def require_base(self, base: str, checksums: Mapping[str, int]) -> None:
        if BASE_CHECKSUMS in self.metadata and (difference := self.difference(checksums)):
            raise Fp8Error(
                f"{base} does not match the model that {self.folder} was trained on: {difference}. "
                f"Name that model as base_model_name_or_path in its {ADAPTER_CONFIG}."
            )

    def vocabulary_size(self, model: PreTrainedModel, trust_remote_code: bool) -> int:
        """Return the number of tokens that the base had when the adapter was trained. peft does not record it."""
        embedding: Any = model.get_input_embeddings()
        ends = [x for x in embedding_and_head(model) if isinstance(x, nn.Embedding | nn.Linear)]
        names = [f"{name}.weight" for name, module in model.named_modules() if module in ends]
        own = len(embedding.weight)
        sizes = [self.weights.shapes[self.replacements[name]][0] for name in names if name in self.replacements]
        sizes = sizes or [max([own, *(token + 1 for name in names for token in self.rows.get(name, [()])[0])])]
        if sizes[0] > own:
            has_tokenizer = (self.folder / "tokenizer_config.json").is_file()
            tokens = len(load_tokenizer(str(self.folder), trust_remote_code)) if has_tokenizer else 0
            # A whole matrix may have spare rows, but a trained row must be a token's.
            if tokens < (1 if any(name in self.replacements for name in names) else sizes[0]):
                raise Fp8Error(
                    f"The adapter in {self.folder} has rows of {sizes[0]:,} tokens, its base of {own:,}, and no "
                    "tokenizer beside it has the new ones. Save its tokenizer there, or name its own base."
                )
        return sizes[0]

    def is_trained_copy(self, name: str) -> bool:
        """Return whether peft loads this tensor into a copy of its module, which leaves any tied module as it was."""
        saved, module = self.settings.get("modules_to_save") or (), f".{name.rpartition('.')[0]}"
        return any(module.endswith(f".{x}") for x in saved) and not self.settings.get("ensure_weight_tying")

    def name_stacks(self, model: nn.Module) -> None:
        """Name the factors of stacked experts for their weights. peft's keys give only the depth of their wrapper."""
        targets = self.settings.get("target_parameters") or ()
        for path, module in model.named_modules() if targets else ():
            names = (f"{path}.{name}" for name, _ in module.named_parameters(recurse=False))
            adapted = [name for name in names if any(name == x or name.endswith(f".{x}") for x in targets)]
            for depth, name in enumerate(reversed(adapted)):  # The last weight's wrapper is the outermost.
                if (stack := stack_of(module)) is None or model.get_parameter(name).ndim != 3:
                    raise Fp8Error(f"The adapter in {self.folder} is no plain LoRA (target_parameters). {USE_PEFT}.")
                if keys := self.factors.pop(f"{path}{'.base_layer' * depth}.weight", None):
                    self.factors[name], self.experts[name] = keys, stack.experts

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename the model's tensors that the adapter refers to."""
        self.factors = {names.get(name, name): keys for name, keys in self.factors.items()}
        self.magnitudes = {names.get(name, name): key for name, key in self.magnitudes.items()}
        self.experts = {names.get(name, name): count for name, count in self.experts.items()}
        self.replacements = {names.get(name, name): key for name, key in self.replacements.items()}
        self.rows = {names.get(name, name): rows for name, rows in self.rows.items()}

    def shapes(self, transposed: set[str]) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that the adapter changes. Weights in `transposed` are stored [in, out]."""
        shapes = {name: self.weights.shapes[key] for name, key in self.replacements.items()}
        for name, keys in self.factors.items():
            a, b = (self.weights.shapes[keys[factor]] if factor in keys else () for factor in "AB")
            if len(a) != 2 or len(b) != 2 or a[0] != b[1] or a[0] % self.experts.get(name, 1):
                raise Fp8Error(f"The adapter in {self.folder} is no pair of matrices for {name}. {USE_PEFT}.")
            matrix = (a[1], b[0]) if name in transposed else (b[0], a[1])
            shapes[name] = (self.experts[name], *matrix) if name in self.experts else matrix
        return shapes

    def change(self, name: str, rows: Any, transposed: bool, expert: int | None = None) -> torch.Tensor:
        """Return the scaled B @ A that the adapter adds to these rows of a weight, or of one expert's, in float32."""
        a, b = (self.weights.read(self.factors[name][factor]) for factor in "AB")  # [r, in], [out, r]
        module = self.factors[name]["A"].removeprefix(_PREFIX).rpartition(".lora_")[0]
        if name in self.experts:
            a, b_t = (x[rows if expert is None else expert] for x in expert_factors(a, b, self.experts[name]))
            b, module, rows = b_t.mT, name, slice(None) if expert is None else rows
        alphas, rank = (self.settings.get("alpha_pattern") or {}).items(), a.shape[-2]
        alpha = next((alpha for key, alpha in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        alpha = self.settings["lora_alpha"] if alpha is None else alpha
        left, right = (a.mT, b.mT) if transposed else (b, a)
        product = left[rows].float() @ right.float()
        return product.mul_(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))

    def with_trained_rows(self, name: str, rows: slice, values: torch.Tensor) -> torch.Tensor:
        """Return `values`, which are these rows of a weight, with those of the adapter's trained tokens replaced."""
        tokens, key = self.rows[name]
        places = torch.tensor(tokens) - (rows.start or 0)
        is_here = (places >= 0) & (places < len(values))
        return values.index_copy(0, places[is_here], self.weights.read(key)[is_here].to(values.dtype))

    def _trained_tokens(self, module: str, key: str) -> list[int]:
        """Return a module's `trainable_token_indices`. The setting is one list, or one for each module's name."""
        tokens = self.settings.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((own for ending, own in tokens.items() if module.endswith(ending)), None)
        is_list = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
        if not is_list or self.weights.shapes[key][:-1] != (len(tokens or ()),):
            raise Fp8Error(f"The adapter in {self.folder} does not say which tokens' rows {key} has. Restore it.")
        return list(tokens or ())

    def _require_plain_lora(self) -> None:
        settings = self.settings
        odd = [name for name in _VARIANTS if settings.get(name)]
        if settings.get("peft_type") != "LORA" or not isinstance(settings.get("lora_alpha"), int | float):
            odd.append(f"peft_type {settings.get('peft_type')}")
        # The other ways to start an adapter change the base's weights too.
        if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            odd.append(f"init_lora_weights {settings['init_lora_weights']}")
        if odd:
            raise Fp8Error(f"The adapter in {self.folder} is no plain LoRA ({odd[0]}). {USE_PEFT}.")
