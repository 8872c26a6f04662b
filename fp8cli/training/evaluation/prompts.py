"""Reads `--sample-prompts`, and tokenizes each prompt as the training data has its own."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fp8cli.data.chat.messages import read_chat
from fp8cli.data.chat.templates import ChatTemplate
from fp8cli.data.readers.json_files import read_json
from fp8cli.data.readers.text_files import read_document
from fp8cli.data.sources import format_of
from fp8cli.data.tokenizing.plain import PlainTokenizer
from fp8cli.errors import Fp8Error, UsageError, first_line
from fp8cli.limits import MOST_SAMPLE_PROMPTS, LimitError

_KEYS = ("messages", "prompt", "text", "instruction")


class Prompt(NamedTuple):
    written: Any  # a text, or a chat's messages
    tokens: list[int]


def read_prompts(
    path: Path, tokenizer: PreTrainedTokenizerBase, task: str, as_chats: bool, now: datetime.datetime, seq_len: int
) -> list[Prompt]:
    """With `as_chats`, a text is a user's message. Otherwise the model continues it as it stands."""
    if task not in ("causal", "seq2seq"):
        raise UsageError(f"--sample-prompts needs a model that writes text, and this task is {task}. Leave it out.")
    template, plain, prompts = ChatTemplate(tokenizer, now), PlainTokenizer(tokenizer), list[Prompt]()
    for location, written, fields in _entries(path):
        if len(prompts) == MOST_SAMPLE_PROMPTS:
            raise LimitError(f"{path} has more than the limit of {MOST_SAMPLE_PROMPTS:,} prompts. Keep a few.")
        if task == "seq2seq" and isinstance(written, str):
            tokens = tokenizer(written, verbose=False).input_ids
        else:
            is_chat = as_chats or not isinstance(written, str)
            text = _rendered(template, location, written, fields) if is_chat else written
            tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            tokens = tokens if is_chat else plain.with_prefix(tokens)
        if not 0 < len(tokens) < seq_len:
            raise Fp8Error(f"{location}: this prompt has {len(tokens):,} tokens, and --seq-len is {seq_len}. Fix it.")
        prompts.append(Prompt(written, list(tokens)))
    if not prompts:
        raise Fp8Error(f"{path} has no prompts. Write one on each line.")
    return prompts


def _entries(path: Path) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each prompt's location, its text or messages, and the rest of its record."""
    if format_of(path) not in ("json", "text", None):
        raise Fp8Error(f"--sample-prompts takes a text file with a prompt on each line, or JSON Lines, not {path}.")
    if format_of(path) != "json":
        lines = enumerate(read_document(path).split("\n"), start=1)
        yield from ((f"{path}, line {number}", line, {}) for number, line in lines if line.strip())
        return
    for record in read_json(path):
        written = next((record.fields[key] for key in _KEYS if record.fields.get(key)), None)
        if not isinstance(written, str | list):
            raise Fp8Error(f"{record.location} has no prompt. Give it a 'prompt' as text, or a list of 'messages'.")
        yield record.location, written, record.fields


def _rendered(template: ChatTemplate, location: str, written: Any, fields: dict[str, Any]) -> str:
    """Return a chat's text up to the start of its next answer. An answer at its end is left out."""
    messages = [{"role": "user", "content": written}] if isinstance(written, str) else written
    others = fields.get("system") or "", fields.get("tools"), fields.get("chat_template_kwargs")
    chat = template.adapted(read_chat(location, messages, [], *others, []))
    try:
        asked = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        return template.render(chat, asked, prompting=True)
    except Exception as error:
        raise Fp8Error(f"{location}: the chat template refuses this prompt ({first_line(error)}). Fix it.") from error
