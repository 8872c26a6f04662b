"""The tags that enclose a model's reasoning, and reasoning that stands in them inside an answer's text."""

import re
from typing import NamedTuple


class ThoughtTags(NamedTuple):
    """An opening and a closing tag, each with the whitespace that models write around it."""

    opening: str
    closing: str

    def occur_in(self, text: str) -> bool:
        return self.closing.strip() in text

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def without_opening(self, answer: str) -> str:
        return re.sub(rf"\A\s*{re.escape(self.opening.strip())}\s*", "", answer)

    def without_empty_thought(self, answer: str) -> str:
        opening, closing = (re.escape(tag.strip()) for tag in self)
        return re.sub(rf"\A\s*({opening}\s*({closing})?|{closing})\s*", "", answer)


class InlineThought(NamedTuple):
    """An answer's reasoning and its words, each with its offset in the text that held both."""

    reasoning: str
    reasoning_start: int
    words: str
    words_start: int


_THINK = ThoughtTags("<think>\n", "\n</think>\n\n")
_NOT_LIKE_XML = (ThoughtTags("<|channel>thought\n", "\n<channel|>"), ThoughtTags("[THINK]", "[/THINK]"))
_TAG = re.compile(r"</?((?:\w+:)?(?:think|thinking|thought|reasoning))>")
_COMMON = (_THINK, ThoughtTags("<thinking>", "</thinking>"), ThoughtTags("<reasoning>", "</reasoning>"), *_NOT_LIKE_XML)


def tags_of(template: str) -> ThoughtTags | None:
    """Return the tags in which a chat template opens, writes or cuts reasoning."""
    if match := _TAG.search(template):
        return ThoughtTags(f"<{match[1]}>\n", f"\n</{match[1]}>\n\n")
    return next((tags for tags in _NOT_LIKE_XML if tags.occur_in(template)), None)


def inline_thought(content: str, own: ThoughtTags | None) -> InlineThought | None:
    """Split a text that begins with reasoning. A template's `own` opening tag may be missing, as prompts write it."""
    start = len(content) - len(content.lstrip())
    for tags in filter(None, (own, *_COMMON)):
        opening, closing = (tag.strip() for tag in tags)
        is_opened, end = content.startswith(opening, start), content.find(closing)
        if end >= 0 and (is_opened or (tags is own and opening not in content)):
            before, after = content[start + is_opened * len(opening) : end].lstrip(), content[end + len(closing) :]
            words = after.lstrip("\n") if after.startswith("\n") else after.lstrip()
            return InlineThought(before.rstrip(), end - len(before), words, len(content) - len(words))
    return None
