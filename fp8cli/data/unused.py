"""Names the columns and keys that training does not use, and refuses those that ask for another kind of training."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from fp8cli.data.readers.records import column_name
from fp8cli.data.readers.values import is_blank
from fp8cli.data.report import Note
from fp8cli.errors import Fp8Error

# These describe a record, and are no part of what it teaches.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids?x|uu?id|guid|hash|url|date|time|timestamp|source|split|version|licen[cs]e|lang|language)"
    r"|index|__index_level_\d+__|unnamed:_0|meta|metadata|dataset|dataset_name|subset|category|domain|topic|tags?|model"
    r"|author|file|file_?name|path|.*ed_at|length|(num|n)_(tokens|turns)|token_count"
)
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
)
_REJECTED = {"rejected_response", "rejected_messages"}  # ms-swift keeps the chosen answer in the messages.
_MEDIA = re.compile(r"(input_)?(image|video|audio)s?|pixel_values")
_LINK_TO_MEDIA = re.compile(r"(image|video|audio)s?_(url|path|file)s?")


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(column_name(name)))


@functools.lru_cache(maxsize=256)
def unused(what: str, name: str) -> Note:
    """Return the note for an unused column or key. `what` says which, as in "the column"."""
    if is_bookkeeping(name):
        return Note("bookkeeping", name[:40])
    return Note("unused", f"{what} '{name[:40]}'")


def is_media(name: str, with_links: bool = True) -> bool:
    return bool(_MEDIA.fullmatch(name) or (with_links and _LINK_TO_MEDIA.fullmatch(name)))


def media_error(location: str, name: str) -> Fp8Error:
    return Fp8Error(
        f"{location}: this record has '{name[:40]}', and fp8 train learns from text, not from images, video or sound. "
        f"Remove it, or train a vision-language model with: {_trl('sft')}"
    )


def refuse_other_training(location: str, others: Mapping[str, Any], used: Collection[str], has_answers: bool) -> None:
    """Refuse a record whose unused columns, `others`, make it one for preference, KTO or multimodal training."""
    filled = {name for name, value in others.items() if not is_blank(value)}
    for name in sorted(filled):
        if is_media(name, with_links=has_answers):
            raise media_error(location, name)
    for chosen, rejected in _PREFERENCES:
        if rejected in filled and chosen in others:
            raise Fp8Error(
                f"{location}: '{chosen}' and '{rejected}' are a preference pair, which fp8 train does not train. "
                f"For DPO: {_trl('dpo')}. To learn the chosen answers alone, add --column completion={chosen}, or "
                f"--column messages={chosen} if they are whole chats."
            )
    if filled & _REJECTED and not any(chosen in used for chosen, _ in _PREFERENCES):
        raise Fp8Error(
            f"{location}: '{min(filled & _REJECTED)}' makes this a preference pair, which fp8 train does not train. "
            f"Remove that column to learn the chosen answers alone. For DPO: {_trl('dpo')}"
        )
    is_verdict = str(others.get("label")).strip().lower() in ("true", "false")
    if has_answers and (is_verdict or "kto_tag" in filled):
        raise Fp8Error(
            f"{location}: '{'label' if is_verdict else 'kto_tag'}' marks answers as good or bad, as for KTO, and fp8 "
            f"train would learn the bad ones too. Keep the good records and remove that column, or run: {_trl('kto')}"
        )


def _trl(method: str) -> str:
    return f"fp8 run -- trl {method} --model_name_or_path MODEL --dataset_name DATASET"
