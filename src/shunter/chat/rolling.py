"""Fits a conversation of any length into a budget of tokens, without calling the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shunter.chat.codec import Codec
from shunter.chat.messages import Message
from shunter.chat.summary import Summary, summarize

_RECENT_TURNS = 2
_LARGEST_SUMMARY, _SMALLEST_FIRST_SUMMARY = 256, 16
_SUMMARY_STEP = 8
_MOST_CUTS = 64
_SHORTEST_CUT = 4
_CUT_MARGIN = 4
_CUT_MARKER = "\n[…]\n"
_HEAD_SHARE = 0.65
_FIRST_REACH = 1024


@dataclass(frozen=True, slots=True)
class ContextMetrics:
    """What was done to a conversation to make it fit."""

    policy: Literal["rolling_summary", "disabled"]
    compressed: bool
    max_seq_len: int
    reserved_output_tokens: int
    available_prompt_tokens: int
    original_messages: int
    original_tokens: int
    prompt_tokens: int
    retained_messages: int
    summarized_messages: int
    dropped_messages: int
    summary_tokens: int
    tokens_saved: int


@dataclass(frozen=True, slots=True)
class Fitted:
    tokens: list[int]
    retained: int
    """How many of the caller's messages are still there, whole or cut."""
    summary: Summary | None = None


class RollingContext:
    """Shortens conversations that do not fit, giving up the least valuable text first."""

    def __init__(
        self, codec: Codec, render: Callable[[Sequence[Message]], str], budget: int
    ) -> None:
        self._codec = codec
        self._render = render
        self._budget = budget

    def shorten(self, messages: Sequence[Message]) -> Fitted | None:
        """None if even the system messages and the last turn cannot be cut down enough."""
        system = [message for message in messages if message.role == "system"]
        dialogue = [message for message in messages if message.role != "system"]
        seams = _seams(dialogue)
        turn_starts = [0, *(i for i in seams if dialogue[i].role == "user")]
        for start in turn_starts[-_RECENT_TURNS:]:
            if fitted := self._summarized(system, dialogue[:start], dialogue[start:]):
                return fitted
        # An agent's turn is one request and many rounds of calls. The older rounds go first.
        turn = turn_starts[-1]
        rounds = [i for i in seams if i > turn and dialogue[i - 1].role == "tool"]
        recent = dialogue[turn:]
        while rounds:
            start, rounds = rounds[len(rounds) // 2], rounds[len(rounds) // 2 + 1 :]
            older = [*dialogue[:turn], *dialogue[turn + 1 : start]]
            recent = [dialogue[turn], *dialogue[start:]]
            if fitted := self._summarized(system, older, recent):
                return fitted
        return self._cut_down([*system, *recent])

    def _summarized(
        self, system: list[Message], older: list[Message], recent: list[Message]
    ) -> Fitted | None:
        retained = len(system) + len(recent)
        bare = self._encode([*system, *recent], tolerance=0)
        if len(bare) > self._budget:
            return None
        allowance = min(_LARGEST_SUMMARY, max(_SMALLEST_FIRST_SUMMARY, self._budget // 4))
        while older and allowance >= _SUMMARY_STEP:
            summary = summarize(older, allowance, self._codec)
            tokens = self._encode([*system, Message("system", summary.text), *recent], allowance)
            if len(tokens) <= self._budget:
                return Fitted(tokens, retained, summary)
            allowance -= max(_SUMMARY_STEP, len(tokens) - self._budget)
        return Fitted(bare, retained)

    def _cut_down(self, messages: list[Message]) -> Fitted | None:
        """Takes the middle out of the longest message, again and again."""
        # Several oversized messages must be measured whole, to find which is the longest.
        oversized = [i for i, message in enumerate(messages) if self._overflows(message.content)]
        if len(oversized) == 1:
            messages[oversized[0]] = self._abridged(messages[oversized[0]])
        contents = [self._codec.encode_plain(message.content) for message in messages]
        for _ in range(_MOST_CUTS + 1):
            longest = max(range(len(messages)), key=lambda i: len(contents[i]))
            content = contents[longest]
            tokens = self._encode(messages, tolerance=len(content))
            overflow = len(tokens) - self._budget
            if overflow <= 0:
                return Fitted(tokens, len(messages))
            if len(content) <= _SHORTEST_CUT:
                break
            text = self._cut(content, max(_SHORTEST_CUT, len(content) - overflow - _CUT_MARGIN))
            messages[longest] = replace(messages[longest], content=text)
            contents[longest] = self._codec.encode_plain(text)
        return None

    def _abridged(self, message: Message) -> Message:
        """Drops, unread, a middle that no cut could keep.

        That lowers the message's length and the overflow alike, so the cut stays the same.
        """
        text, reach = message.content, _FIRST_REACH
        while 0 < (head := text.find(" ", reach)) < (tail := text.rfind(" ", 0, -reach)):
            if self._overflows(text[:head]) and self._overflows(text[tail:]):
                return replace(message, content=text[:head] + text[tail:])
            reach *= 2
        return message

    def _overflows(self, text: str) -> bool:
        return len(self._codec.encode(self._codec.escape(text), limit=self._budget)) > self._budget

    def _cut(self, tokens: list[int], length: int) -> str:
        marker = self._codec.encode_plain(_CUT_MARKER)
        kept = max(1, length - len(marker))
        head = max(1, int(_HEAD_SHARE * kept))
        ending = [*marker, *tokens[head - kept :]] if kept > head else []
        return self._codec.decode([*tokens[:head], *ending])

    def _encode(self, messages: Sequence[Message], tolerance: int) -> list[int]:
        """The prompt, unless it overflows by more than `tolerance`: then only enough to show so.

        No step's outcome depends on an overflow beyond its tolerance, and not measuring it keeps
        the whole cost linear.
        """
        return self._codec.encode(self._render(messages), limit=self._budget + tolerance)


def _seams(dialogue: Sequence[Message]) -> list[int]:
    """The places where a dialogue can be divided without parting a call from its result."""
    seams, result_follows = [], False
    for index in range(len(dialogue) - 1, 0, -1):
        message = dialogue[index]
        if message.role != "user":
            result_follows = message.role == "tool"
        if not result_follows:
            seams.append(index)
    return seams[::-1]
