"""Applies `--chat-template`, which names a Jinja file, a model's folder or a model on the Hub."""

import logging
import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.templates import template_texts
from fp8cli.data.readers.text_files import read_document
from fp8cli.errors import Fp8Error
from fp8cli.hf.loading import load_tokenizer

log = logging.getLogger(__name__)

_HUB_MODEL = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.jinja)(?<!\.j2)(?<!\.txt)(?<!\.json)")


def replace_chat_template(tokenizer: PreTrainedTokenizerBase, source: Path, trust_remote_code: bool) -> None:
    # As for data, a name whose first part exists here is a mistyped path.
    is_on_the_hub = _HUB_MODEL.fullmatch(str(source)) and not Path(source.parts[0]).exists()
    if not is_on_the_hub and not (source / "tokenizer_config.json").is_file():
        tokenizer.chat_template = read_document(source / "chat_template.jinja" if source.is_dir() else source)
        return
    try:
        other = load_tokenizer(str(source), trust_remote_code)
    except Fp8Error as error:
        raise Fp8Error(f"--chat-template {source} is no file, and as a model it cannot be read. {error}") from error
    if not (text := "".join(template_texts(other))):
        raise Fp8Error(f"--chat-template {source} has no chat template. Name an instruct model, or a Jinja file.")
    tokenizer.chat_template, own = other.chat_template, tokenizer.get_vocab()
    if missing := [token for token in other.get_added_vocab() if token.strip() and token in text and token not in own]:
        log.warning(
            "The template of %s has tokens that this model lacks, which it will learn as plain text: %s.",
            *(source, ", ".join(missing[:8])),
        )
