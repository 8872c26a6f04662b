"""Joins a chat's turns into as few texts as its template allows, so that each turn is learnt once, as it is served."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from fp8cli.data.chat.omissions import omissions
from fp8cli.data.chat.stops import SpecialTokens, StopFinder
from fp8cli.data.chat.templates import ChatTemplate
from fp8cli.data.chat.turns import Turn, TurnRenderer
from fp8cli.data.examples import Chat, Span
from fp8cli.data.readers.values import text_of
from fp8cli.data.report import Note, Notes

_SPLIT = Note(
    "info", "the chat template rewrites earlier turns, so the chat is several samples, with each turn learnt once"
)
_NO_STOP = Note("info", "the chat template ends an answer with no special token, so the end-of-text token is added")
_STOPS_EARLY = Note("warning", "an answer has a stop token inside it, where generation will stop")
_UNANSWERED = Note("warning", "the messages after the last answer that is learnt are not used")


class Transcript(NamedTuple):
    """The text of one sample."""

    text: str
    answers: list[Span]
    masked: list[Span]  # the parts of those that are not learnt


class RenderedChat(NamedTuple):
    transcripts: list[Transcript]
    stop_tokens: set[int]
    is_cut: bool  # whether answers are left out because their prompts are too long


class ChatRenderer:
    def __init__(
        self, template: ChatTemplate, specials: SpecialTokens, model_stops: Collection[int], fits: Callable[[str], bool]
    ) -> None:
        """`fits` tells whether a prompt leaves room for an answer."""
        self._template, self._specials, self._fits = template, specials, fits
        self._stops = StopFinder(template, specials, model_stops)

    def render(self, chat: Chat, notes: Notes) -> RenderedChat:
        renderer, turns, is_cut = TurnRenderer(self._template, self._stops, chat, notes), list[Turn](), False
        for index in chat.answers:
            if (prompt := renderer.prompt(index)) is None:
                continue
            if self._fits(prompt):
                turns += renderer.turns(index, prompt)
                continue
            # Each answer costs two renderings, so an endless chat is left here. A prompt can shrink only once the
            # user has spoken again, when a template drops the reasoning of the turns before.
            is_cut = True
            if index and chat.messages[index - 1]["role"] == "user":
                break
        transcripts = _joined(turns)
        if turns:
            texts = [text_of(chat.location, "messages", transcript.text) for transcript in transcripts]
            notes += omissions(self._template, renderer.chat, turns, texts)
            notes += [_SPLIT] * (len(transcripts) > 1)
            notes += [_NO_STOP] * any(turn.answer.is_foreign and turn.answer.stop for turn in turns)
            notes += [_STOPS_EARLY] * any(self._stops.stops_early(turn.answer) for turn in turns)
            notes += [_UNANSWERED] * (max(chat.answers) + 1 < len(chat.messages))
        stop_tokens = {self._specials.ids[turn.answer.stop] for turn in turns if turn.answer.stop}
        return RenderedChat(transcripts, stop_tokens, is_cut)


def _joined(turns: list[Turn]) -> list[Transcript]:
    """Continue a transcript with each turn whose prompt begins with all of it, and else start another."""
    transcripts: list[Transcript] = []
    for turn in turns:
        earlier = transcripts[-1] if transcripts else None
        continues = earlier and turn.prompt.startswith(earlier.text[: earlier.answers[-1][1]])
        _, answers, masked = transcripts.pop() if continues else Transcript("", [], [])
        start = len(turn.prompt)
        answers.append((start, start + len(turn.answer.text)))
        masked += [(start + first, start + end) for first, end in turn.masked]
        transcripts.append(Transcript(turn.prompt + turn.answer.text + turn.answer.spacing, answers, masked))
    return transcripts
