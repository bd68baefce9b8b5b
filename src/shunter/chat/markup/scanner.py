"""Reads text that is still arriving.

A parser is written as if the whole reply were there. Each method here is a generator that yields
when it needs more text, so the parser's own stack is its state, and no character is read twice
but for the few that might begin a marker. No result depends on how the text was divided.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_IN_STRING = re.compile(r'["\\]')
_IN_BRACKETS = re.compile(r'["\[\]{}<]')
_END_OF_WORD = re.compile(r"[\s,\]}<]")
_END_OF_NAME = re.compile(r"""[\s"'<>(){}\[\],=`]""")
_END_OF_SPACE = re.compile(r"\S")


def discard(text: str) -> None:
    """A sink for text that nobody wants."""


class Scanner:
    def __init__(self) -> None:
        self.cut = False
        """The reply was ended from outside, so it may stop halfway through some markup."""
        self._text = ""
        self._ended = False
        self._record: list[str] | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._text)

    def feed(self, text: str) -> None:
        self._text += text

    def put_back(self, text: str) -> None:
        self._text = text + self._text

    def end(self, *, cut: bool) -> None:
        """From now on no method yields."""
        self._ended, self.cut = True, cut

    def record(self) -> None:
        self._record = []

    def recorded(self) -> str:
        """All that has been read since `record`."""
        record, self._record = self._record or [], None
        return "".join(record)

    def peek(self) -> Steps[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def accept(self, *markers: str) -> Steps[str | None]:
        """Reads one of the markers, if it comes next."""
        marker = yield from self.ahead(*markers)
        return marker and self._take(len(marker))

    def ahead(self, *markers: str) -> Steps[str | None]:
        """The one of the markers that comes next, which is left unread."""
        while True:
            for marker in markers:
                if self._text.startswith(marker):
                    return marker
            if not any(marker.startswith(self._text) for marker in markers):
                return None
            if self._ended:
                if self.cut:
                    self._text = ""
                return None
            yield

    def symbol(self, *markers: str) -> Steps[str | None]:
        """`accept`, after any white space."""
        yield from self.space(discard)
        return (yield from self.accept(*markers))

    def space(self, sink: Sink) -> Steps[None]:
        yield from self._before(_END_OF_SPACE, sink)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str | None]:
        """Passes text on up to the first of the markers, which it reads too. None at the end."""
        pattern = _marker_or_its_start(markers)
        while True:
            found = pattern.search(self._text)
            sink(self._take(found.start() if found else len(self._text)))
            if found and found[0] in markers:
                return self._take(len(found[0]))
            if self._ended:
                rest = self._take(len(self._text))
                sink("" if self.cut else rest)
                return None
            yield

    def text_until(self, *markers: str) -> Steps[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def text_before(self, character: re.Pattern[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self._before(character, pieces.append)
        return "".join(pieces)

    def word(self) -> Steps[str]:
        """A name or a number, after any white space."""
        yield from self.space(discard)
        return (yield from self.text_before(_END_OF_NAME))

    def json(self, sink: Sink) -> Steps[None]:
        """Passes one value on as it is, without judging it. A tag outside a string ends it."""
        yield from self.space(discard)
        if (yield from self.peek()) not in ('"', "[", "{"):
            yield from self._before(_END_OF_WORD, sink)
            return
        depth = 0
        while (found := (yield from self._before(_IN_BRACKETS, sink))) and found != "<":
            sink(self._take(1))
            if found == '"':
                yield from self._rest_of_string(sink)
            else:
                depth += 1 if found in "[{" else -1
            if not depth:
                return

    def json_text(self) -> Steps[str]:
        pieces: list[str] = []
        yield from self.json(pieces.append)
        return "".join(pieces)

    def _rest_of_string(self, sink: Sink) -> Steps[None]:
        while (yield from self._before(_IN_STRING, sink)) == "\\":
            sink(self._take(1))
            yield from self.peek()
            sink(self._take(1))
        sink(self._take(1))

    def _before(self, character: re.Pattern[str], sink: Sink) -> Steps[str]:
        """Passes text on up to a character, which it returns and leaves. Nothing at the end."""
        while not (found := character.search(self._text)):
            sink(self._take(len(self._text)))
            if self._ended:
                return ""
            yield
        sink(self._take(found.start()))
        return found[0]

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        if self._record is not None:
            self._record.append(taken)
        return taken


@cache
def _marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    options = [*map(re.escape, markers), *(rf"{re.escape(start)}\Z" for start in starts)]
    return re.compile("|".join(options) or "(?!)")
