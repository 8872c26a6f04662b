"""Reads training text and turns it into samples of tokens."""

import codecs
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8cli.errors import Fp8Error

log = logging.getLogger(__name__)

_TOKENIZER_BATCH = 256


class Text(NamedTuple):
    line: int | None  # None for a whole file
    text: str


class Sample(NamedTuple):
    line: int | None
    tokens: np.ndarray


def read_texts(path: Path) -> list[Text]:
    """A .txt file is one document; a .jsonl file has one in the `text` of each line."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix not in (".txt", ".jsonl"):
        raise Fp8Error(f'Cannot train on {path}. Give a .txt file, or a .jsonl file of {{"text": "..."}} lines.')
    texts = [Text(None, "".join(_lines(path)))] if suffix == ".txt" else list(_records(path))
    kept = [entry for entry in texts if entry.text.strip()]
    if not kept:
        raise Fp8Error(f"{path} holds no text. Give a file with something to train on.")
    if len(kept) < len(texts):
        log.warning("%s: left out %d of %d records, whose text is empty.", path, len(texts) - len(kept), len(texts))
    return kept


def tokenize(path: Path, texts: list[Text], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> list[Sample]:
    """Each text ends with end-of-text. One that is longer than `seq_len` becomes several samples."""
    samples, end, too_short = [], tokenizer.eos_token_id, 0
    for start in range(0, len(texts), _TOKENIZER_BATCH):
        batch = texts[start : start + _TOKENIZER_BATCH]
        encoded = tokenizer([entry.text for entry in batch], return_attention_mask=False, verbose=False)
        for entry, ids in zip(batch, encoded["input_ids"], strict=True):
            tokens = np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], dtype=np.int32)
            too_short += len(tokens) < 2
            # A lone token has nothing to predict.
            samples += [Sample(entry.line, tokens[at : at + seq_len]) for at in range(0, len(tokens) - 1, seq_len)]
    if not samples:
        raise Fp8Error(f"No text in {path} is as long as two tokens. Give a file with something to train on.")
    if too_short:
        log.warning("%s: left out %d of %d records, which are under two tokens long.", path, too_short, len(texts))
    return samples


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line or not _is_unicode(line):
                    raise Fp8Error(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except UnicodeError as error:
        raise Fp8Error(f"{path} starts as UTF-16 but is not. Save the file as UTF-8.") from error
    except OSError as error:
        raise Fp8Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _records(path: Path) -> Iterator[Text]:
    for number, line in enumerate(_lines(path), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line.lstrip("\ufeff"))  # files that were joined keep their byte-order marks
        except json.JSONDecodeError as error:
            raise Fp8Error(f"{where}: not JSON ({error.msg}). Each line must be one whole object.") from error
        if not isinstance(record, dict) or "text" not in record:
            found = (
                f"has {', '.join(itertools.islice(record, 5)) or 'none'}"
                if isinstance(record, dict)
                else "is no object"
            )
            raise Fp8Error(f'{where}: no "text" field (the record {found}). Write lines as {{"text": "..."}}.')
        if not isinstance(record["text"], str) or not _is_unicode(record["text"]):
            raise Fp8Error(f'{where}: "text" must be a string of valid Unicode. Mend or remove the line.')
        yield Text(number, record["text"])
