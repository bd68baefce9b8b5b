"""What to expect of one reply, and the parser that takes it apart."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from shunter.chat.markup.fragments import Fragment, Kind, Transcript
from shunter.chat.markup.grammar import Grammar
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.tools import ToolUse


class Opening(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


class Markup(Protocol):
    """One way to lay out a whole reply."""

    @property
    def markers(self) -> Collection[str]:
        """Its spellings. The parser must see them, even where they hold special tokens."""

    @property
    def terminators(self) -> Collection[str]:
        """Special tokens that end a reply, whether or not the checkpoint says so."""

    @property
    def end_of_thought(self) -> str:
        """What closes a thought, up to where the model chooses how to go on. Empty without any."""

    def opening(self, prompt: str, *, continued: bool) -> Opening: ...

    def empty_thought(self, prompt: str) -> str:
        """What to add to a prompt, so that the model finds its reasoning already over."""

    def read(self, scanner: Scanner, out: Transcript, form: "ReplyForm") -> Steps[None]: ...

    def rule(self, grammar: Grammar, form: "ReplyForm", answer: str | None) -> str:
        """The replies that obey the form. Their text matches `answer`, if there is one."""


@dataclass(frozen=True, slots=True)
class ReplyForm:
    markup: Markup
    opening: Opening
    use: ToolUse
    marker_tokens: Collection[str] = ()
    """The vocabulary's added tokens that occur in the markup's markers."""
    shaped: bool = False
    """A grammar shapes the text, so what looks like markup inside it is text too."""

    @property
    def is_free(self) -> bool:
        """No grammar holds the model to its format, so the parser forgives it more."""
        return not (self.shaped or self.use.enforced)


class ReplyParser:
    """Does constant work per character, and gives the same fragments however text is divided."""

    def __init__(self, form: ReplyForm, *, shaped: bool = False) -> None:
        self._scanner = Scanner()
        self._out = Transcript()
        self._steps = form.markup.read(self._scanner, self._out, replace(form, shaped=shaped))

    @property
    def is_reasoning(self) -> bool:
        return self._out.kind is Kind.REASONING

    @property
    def is_holding(self) -> bool:
        """The latest text could be the start of a marker."""
        return self._scanner.is_holding

    def push(self, text: str) -> list[Fragment]:
        """The fragments that are now certain."""
        self._scanner.feed(text)
        next(self._steps, None)
        return self._out.take()

    def finish(self, *, cut: bool) -> list[Fragment]:
        """The rest. If the reply was `cut` short, unfinished markup is dropped, not shown."""
        self._scanner.end(cut=cut)
        next(self._steps, None)
        self._out.end(cut=cut)
        return self._out.take()
