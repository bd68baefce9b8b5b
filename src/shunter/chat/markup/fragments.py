"""What a reply is made of, once its markup is gone."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()
    """Begins a tool call. Its text is the tool's whole name."""
    ARGUMENTS = auto()
    """JSON for the latest call."""


class Fragment(NamedTuple):
    kind: Kind
    text: str


def merged(fragments: Iterable[Fragment]) -> list[Fragment]:
    """Joins the fragments of each text, each thought and each call's arguments."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in fragments:
        if runs and kind is runs[-1][0] and kind is not Kind.CALL:
            runs[-1][1].append(text)
        elif text:
            runs.append((kind, [text]))
    return [Fragment(kind, "".join(texts)) for kind, texts in runs]


class Transcript:
    """Collects what a parser finds. White space that touches markup belongs to the markup."""

    def __init__(self) -> None:
        self.calls = 0
        self.kind = Kind.TEXT
        """Of the section that is being written."""
        self._fragments: list[Fragment] = []
        self._space: list[str] = []
        self._after_markup = False
        self._owes_arguments = False

    def begin(self, kind: Kind) -> None:
        """Ends a section. `write` adds to the next."""
        if self._owes_arguments:
            self.write("{}")
        self.kind, self._space, self._after_markup = kind, [], True

    def begin_call(self, name: str) -> None:
        self.begin(Kind.ARGUMENTS)
        self._fragments.append(Fragment(Kind.CALL, name))
        self.calls += 1
        self._owes_arguments = True

    def write(self, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        if body := text.rstrip():
            self._fragments.append(Fragment(self.kind, "".join(self._space) + body))
            self._space.clear()
            self._after_markup = self._owes_arguments = False
        if space := text[len(body) :]:
            self._space.append(space)

    def end(self, *, cut: bool) -> None:
        if self._space and self.kind is Kind.TEXT:
            self._fragments.append(Fragment(Kind.TEXT, "".join(self._space)))
        elif self._owes_arguments and not cut:
            self.write("{}")

    def take(self) -> list[Fragment]:
        fragments, self._fragments = self._fragments, []
        return fragments
