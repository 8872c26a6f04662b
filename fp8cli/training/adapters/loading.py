"""Starts a run from a saved adapter: MODEL, or the run's own result if it is being extended."""

from typing import Any

import torch
from transformers import PreTrainedModel

from fp8cli.compat.key_mapping import key_groups
from fp8cli.errors import Fp8Error, first_and_count
from fp8cli.hf.adapter import Adapter
from fp8cli.hf.weights.reader import Weights
from fp8cli.model.token_rows import token_rows_of


def frozen_keys(adapter: Adapter, peft_model: Any) -> dict[str, str]:
    """Return by name the keys of the base's tensors that an adapter holds but does not train, as resized embeddings."""
    trained = _saved_state(peft_model)
    return {name: key for name, key in adapter.replacements.items() if key not in trained}


def require_fitting(adapter: Adapter, peft_model: Any, model: PreTrainedModel) -> None:
    """Fail unless every tensor of the adapter has its place, and every trained one its value. peft would only warn."""
    own, frozen = model.state_dict(), frozen_keys(adapter, peft_model)
    expected = {key: x.shape for key, x in _saved_state(peft_model).items()}
    expected |= {key: own[name].shape for name, key in frozen.items() if name in own}
    found = {key: adapter.weights.shapes[key] for key in adapter.keys if key not in adapter.row_keys}
    if wrong := sorted(key for key in expected.keys() | found.keys() if expected.get(key) != found.get(key)):
        raise Fp8Error(
            f"The adapter in {adapter.folder} does not fit this {type(model).__name__}, in {first_and_count(wrong)}. "
            "Merge it with fp8 export, and train a new adapter on that."
        )


def with_frozen_tensors(weights: Weights, model: PreTrainedModel, adapter: Adapter, peft_model: Any) -> Weights:
    """Return a view of the base's weights with the adapter's frozen tensors in their places, tied ones included."""
    own = model.state_dict(keep_vars=True)
    replaced = {own[name]: key for name, key in frozen_keys(adapter, peft_model).items()}
    for group in key_groups(model, weights.shapes) if replaced else ():
        if not group.converter and (key := replaced.get(own.get(group.name))):
            weights = weights.with_tensor_of(group.keys[0], adapter.weights, key)
    return weights


@torch.no_grad()
def load_adapter(adapter: Adapter, peft_model: Any) -> None:
    """Load the trained tensors. No weight may be sharded yet."""
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(peft_model, {key: adapter.weights.read(key) for key in _saved_state(peft_model)})
    for name, (tokens, key) in adapter.rows.items():
        module = peft_model.get_base_model().get_submodule(name.removesuffix(".weight"))
        rows = token_rows_of(module)
        assert rows
        places = [rows.tokens.tolist().index(token) for token in tokens]
        rows.deltas[places] = (adapter.weights.read(key).float() - module.weight[tokens].float()).to(rows.deltas)


def needs_whole_weights(adapter: Adapter) -> bool:
    """Return whether loading the adapter reads or replaces a matrix of the base, of which a shard has only a part."""
    return bool(adapter.rows or adapter.replacements)


def _saved_state(peft_model: Any) -> dict[str, torch.Tensor]:
    from peft import get_peft_model_state_dict

    return dict(get_peft_model_state_dict(peft_model, save_embedding_layers=False))
