"""Checks the rendered text for whatever in a chat the template has left out."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fp8cli.data.chat.messages import REASONING
from fp8cli.data.chat.reasoning import inline_thought
from fp8cli.data.chat.templates import ANOTHER_TEMPLATE, MARKER, ChatTemplate
from fp8cli.data.chat.turns import Turn
from fp8cli.data.examples import Chat, Message
from fp8cli.data.report import Note
from fp8cli.data.unused import is_bookkeeping, unused
from fp8cli.errors import Fp8Error

_STANDARD_KEYS = {"role", "content", "tool_calls", *REASONING}
_SHORT = 12  # characters; a shorter text may be in the rendering by chance


def omissions(template: ChatTemplate, chat: Chat, turns: Sequence[Turn], texts: Sequence[str]) -> Iterator[Note]:
    """Yield a note for each thing that none of the chat's samples, `texts`, shows. Refuse a lost answer or call."""
    answers: dict[int, str] = {}
    for turn in turns:
        answers[turn.message] = answers.get(turn.message, "") + turn.answer.text
    tried = set()
    for index, message in enumerate(chat.messages[: max(answers) + 1]):
        role, content = message["role"], message["content"] or ""
        thought = inline_thought(content, template.thought_tags) if role == "assistant" else None
        words = thought.words if thought else content
        if index in answers:
            yield from _of_an_answer(template, chat, index, words, answers[index])
        elif not _is_in(words, texts) or (
            role != "user" and 0 < len(words.strip()) < _SHORT and not _matters(template, chat, index, "content")
        ):
            yield _left_out(f"the text of a message from the {role}")
        elif not _is_in(message.get(REASONING[0]) or (thought.reasoning if thought else ""), texts):
            yield _left_out("the reasoning of a turn that is not learnt")
        elif not all(_is_in(call["function"]["name"], texts) for call in message.get("tool_calls", ())):
            yield _left_out("the tool calls of a turn that is not learnt")
        for name in [name for name in message if name not in _STANDARD_KEYS and (role, name) not in tried]:
            tried.add((role, name))
            if is_bookkeeping(name) or (role, name) == ("tool", "name"):  # These only tie a result to its call.
                yield from [] if _is_in(str(message[name]), texts) else [Note("bookkeeping", name[:40])]
            elif not _matters(template, chat, index, name):
                yield unused("the message key", name)
    if chat.tools:
        without_tools = template.try_render(chat._replace(tools=None), chat.messages[: turns[-1].message], True)
        yield from [_left_out("'tools'")] * any(turn.prompt == without_tools for turn in turns)
    for name in chat.options:
        if not any(re.search(rf"\b{re.escape(name)}\b", source) for source in template.texts):
            yield Note("unused", f"'{name[:40]}' of chat_template_kwargs")


def _of_an_answer(template: ChatTemplate, chat: Chat, index: int, words: str, answer: str) -> Iterator[Note]:
    calls = [call["function"] for call in chat.messages[index].get("tool_calls", ())]
    lacks_calls, lacks_words = not all(call["name"] in answer for call in calls), not _is_in(words, [answer])
    if lacks_calls or (lacks_words and not calls and not _matters(template, chat, index, "content")):
        what = "tool calls" if lacks_calls else "an answer"
        raise Fp8Error(f"{chat.location}: the chat template leaves {what} out. Give another: {ANOTHER_TEMPLATE}.")
    if lacks_words:
        yield _left_out("the words beside a tool call" if calls else "a part of an answer")
    if not all(_is_in(text, [answer]) for call in calls for text in _strings_in(call["arguments"])):
        yield _left_out("a tool call or its arguments")


def _matters(template: ChatTemplate, chat: Chat, index: int, name: str) -> bool:
    """Return whether a key of a message changes the text of the first answer that is or follows that message."""
    answer, message = min(at for at in chat.answers if at >= index), chat.messages[index]
    changed: Message = {key: value for key, value in message.items() if key != name}
    changed.setdefault("content", MARKER)
    messages = chat.messages[: answer + (answer == index)]
    variants = messages, [*messages[:index], changed, *messages[index + 1 :]]
    return len({template.try_render(chat, variant, prompting=answer > index) for variant in variants}) > 1


def _is_in(part: str, texts: Sequence[str]) -> bool:
    """Return whether one of the texts has `part`, which a template may trim, or escape for JSON or Python."""
    part = part.strip()
    if any(part in text for text in texts):
        return True
    escaped = json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1], repr(part)[1:-1]
    return any(spelling in text for spelling in escaped for text in texts)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _left_out(what: str) -> Note:
    return Note("warning", f"the chat template leaves out {what}")
