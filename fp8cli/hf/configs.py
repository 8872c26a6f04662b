"""Reads a model's config from the Hub or a folder, with errors that name the remedy."""

from pathlib import Path

import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, PreTrainedConfig

from fp8cli.compat.hf_models import attention_implementation, reset_attention_implementation
from fp8cli.errors import Fp8Error, caused_by, first_line
from fp8cli.hf.folder.run_record import warn_if_superseded
from fp8cli.hf.model_limits import check_config_files, check_counts
from fp8cli.limits import LimitError
from fp8cli.settings import require_path

_GGUF = "{} is a GGUF checkpoint, which cannot be trained. Use the model that it was made from."


def load_config(model: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    """Load and check a model's config. From the Hub, only config.json is downloaded."""
    _check_location(model)
    warn_if_superseded(Path(model))
    try:
        check_config_files(model)
        raw, _ = PreTrainedConfig.get_config_dict(model)
    except LimitError:
        raise
    except Exception as error:
        raise explain_unreadable(model, error) from error
    if not isinstance(raw, dict):
        raise broken_config(model, TypeError("it holds no JSON object"))
    if not raw:
        if "gguf" in model.lower():
            raise Fp8Error(_GGUF.format(model))
        raise Fp8Error(f"{model} has no config.json, or an empty one. Name a full transformers model.")
    check_counts(model, raw)
    known = isinstance(raw.get("model_type"), str) and raw["model_type"] in transformers.CONFIG_MAPPING
    if not known and "auto_map" in raw and not trust_remote_code:
        raise Fp8Error(f"{model} is defined by code of its own. Read that code, then add --trust-remote-code.")
    if not known and "auto_map" not in raw:
        raise Fp8Error(
            f"The config.json of {model} has the model_type {raw.get('model_type')!r}, which transformers "
            f"{transformers.__version__} does not know. Fix the file, or run: pip install -U transformers"
        )
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise broken_config(model, error) from error
    # Any other attention that a config asks for may be a kernel from the Hub, which is remote code.
    if attention_implementation(config) not in (None, "eager", "sdpa"):
        reset_attention_implementation(config)
    return config


def _check_location(model: str) -> None:
    require_path("MODEL", model)
    path = Path(model)
    if path.suffix == ".gguf":
        raise Fp8Error(_GGUF.format(model))
    if path.is_dir() and not (path / "config.json").is_file():
        if any(path.glob("*.gguf")):
            raise Fp8Error(_GGUF.format(model))
        if (path / "adapter_config.json").is_file():
            raise Fp8Error(f"{model} holds a LoRA adapter. Merge it into its model first: fp8 export --format bf16.")
        if (path / "run.json").is_file():
            raise Fp8Error(f"The run in {model} has not finished, so it has no model. Go on with fp8 train --resume.")
        raise Fp8Error(f"{model} has no config.json. Name a folder that save_pretrained wrote for a full model.")
    if not path.exists():
        try:
            validate_repo_id(model)
        except HFValidationError as error:
            raise Fp8Error(
                f"There is no folder {model}. Name a model folder, or a Hub id such as owner/name."
            ) from error


def explain_unreadable(model: str, error: Exception) -> Fp8Error:
    if Path(model).exists():
        return broken_config(model, error.__context__ or error)
    if caused_by(error, GatedRepoError):
        page = f"https://huggingface.co/{model}"
        return Fp8Error(f"{model} is gated. Accept its terms at {page}, then run: hf auth login")
    if caused_by(error, RepositoryNotFoundError):
        return Fp8Error(
            f"{model} is neither a folder nor a model on the Hub. Check the name; if it is private, run: hf auth login"
        )
    return Fp8Error(
        f"{model} is not a folder, and could not be fetched from the Hub ({first_line(error)}). "
        "Check the name, your access and the connection."
    )


def broken_config(model: str, error: BaseException) -> Fp8Error:
    return Fp8Error(f"The config.json of {model} is broken: {first_line(error)}. Fix it, or download it again.")
