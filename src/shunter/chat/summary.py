"""An extractive summary of a conversation's older messages, within a number of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from shunter.chat.messages import Message
from shunter.chat.tokenizer import Tokenizer

_HEADING = "Conversation summary of older turns:"
_GAP = "[…]"
_LONGEST_SNIPPET = 240
_HEAD_SHARE = 0.68


@dataclass(frozen=True, slots=True)
class Summary:
    text: str
    messages: int
    """How many have a line of their own."""
    tokens: int


def summarize(older: Sequence[Message], budget: int, tokenizer: Tokenizer) -> Summary:
    """Gives each message, newest first, the longest line that still fits."""
    draft = _Draft(len(older), budget, tokenizer)
    for message in reversed(older):
        if text := " ".join(message.content.split()):
            draft.offer(f"- {message.role.capitalize()}:", text)
    if draft.lines:
        text = _compose(draft.lines, len(older) - len(draft.lines))
    else:
        text = f"{_HEADING}\n- [{len(older)} earlier messages omitted.]"
        if len(tokens := tokenizer.encode_plain(text)) > budget:
            text = tokenizer.decode(tokens[:budget])
    return Summary(text, len(draft.lines), len(tokenizer.encode_plain(text)))


class _Draft:
    """The lines so far, oldest first.

    A line is accepted only by measuring the whole summary. But a long conversation offers
    thousands more once the summary is nearly full, and two cheaper tests turn those away.
    """

    def __init__(self, messages: int, budget: int, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._messages = messages
        self._budget = budget
        self._tokenizer = tokenizer
        self._cost = cache(self._measure_line)
        self._room = self._measure_room()

    def offer(self, label: str, text: str) -> None:
        # Bisection reaches the whole text only after a cut of it has fitted.
        if len(text) > 1 and self._cost(f"{label} {_GAP}") >= self._room:
            return
        best = None
        low, high = 1, min(_LONGEST_SNIPPET, len(text))
        while low <= high:
            length = (low + high) // 2
            snippet = _snippet(text, length)
            if self._fits(label, snippet):
                best, low = snippet, length + 1
            else:
                high = length - 1
        if best is not None:
            self.lines.insert(0, f"{label} {best}")
            self._room = self._measure_room()

    def _fits(self, label: str, snippet: str) -> bool:
        # Every word takes a token, though the last may share it with the line break.
        if _GAP in snippet and self._cost(f"{label} {_GAP}") + snippet.count(" ") - 1 > self._room:
            return False
        line = f"{label} {snippet}"
        return self._cost(line) <= self._room and self._measure([line, *self.lines]) <= self._budget

    def _measure_room(self) -> int:
        """The most that the next line can cost. A lone message's is followed by no line break."""
        return self._budget - self._measure(self.lines) + (self._messages == 1)

    def _measure(self, lines: Sequence[str]) -> int:
        """The summary of `lines`, counting one more message as shown than is so far."""
        return self._count(_compose(lines, self._messages - len(self.lines) - 1))

    def _measure_line(self, line: str) -> int:
        """What a line adds between the heading and the next line."""
        return self._count(f"turns:\n{line}\n-") - self._count("turns:\n-")

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode_plain(text))


def _compose(lines: Sequence[str], omitted: int) -> str:
    noun = "message" if omitted == 1 else "messages"
    closing = [f"- [{omitted} earlier {noun} omitted.]"] if omitted > 0 else []
    return "\n".join([_HEADING, *lines, *closing])


def _snippet(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    head = max(1, int(_HEAD_SHARE * length))
    tail = max(1, length - head - len(f" {_GAP} "))
    return f"{text[:head].rstrip()} {_GAP} {text[-tail:].lstrip()}"
