"""Loads a model's tokenizer."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from fp8cli.errors import Fp8Error, first_line
from fp8cli.hf.model_limits import check_tokenizer_files
from fp8cli.limits import LimitError


def load_tokenizer(model: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    remedy = "Put the model's tokenizer files beside its config.json."
    try:
        check_tokenizer_files(model)
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except LimitError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise Fp8Error(
                f"The tokenizer of {model} is code of its own. Read it, then add --trust-remote-code."
            ) from error
        raise Fp8Error(f"Cannot load the tokenizer of {model}: {first_line(error)}. {remedy}") from error
    # Without its files, transformers may build one that knows little more than its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Fp8Error(f"{model} has no tokenizer. {remedy}")
    return tokenizer
