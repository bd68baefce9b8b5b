"""What Vela's two prompt formats share: rows, and cutting the state until a row fits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer

from shunter.decisions.parts import MAX_CHARACTERS, StateParts
from shunter.decisions.query import Kind, Question
from shunter.decisions.rejection import TooLong
from shunter.plan import Array, Floats

Kept = dict[str, range]
"""The tokens of each part that a row holds."""


class Scores(NamedTuple):
    question: Question
    logits: Array
    """One for each option; for a span question, `[word, label]`."""
    words: slice = slice(0)
    """Which of its target's words those are."""


class Block(NamedTuple):
    tokens: list[int]
    score: Callable[[Floats], list[Scores]]
    """Takes the hidden state of each token up to `needed`."""
    needed: int | None = None
    """In a causal model, the tokens after the last one that is scored need not be computed."""


class Cut(NamedTuple):
    role: str
    wanted: int
    kept: int


@dataclass(frozen=True, slots=True)
class Row:
    """Each block continues the prefix, and sees no other block."""

    prefix: list[int]
    blocks: list[Block]
    idle_tokens: int = 0
    """Those that Vela's own runtime computes and reports, though no answer depends on them."""
    cuts: Sequence[Cut] = ()
    """What its blocks should have read and do not. A window's slice of a part is no cut."""

    @property
    def input_tokens(self) -> int:
        return len(self.prefix) + sum(len(b.tokens) for b in self.blocks) + self.idle_tokens


class PromptFormat(ABC):
    """How one model of the family reads a query."""

    span_heads: Sequence[str] = ()

    def __init__(self, tokenizer: Tokenizer, window: int) -> None:
        self.tokenizer = tokenizer
        self._window = window

    def span_head(self, question: Question) -> str | None:
        return None

    def rows(self, questions: Sequence[Question], parts: StateParts) -> Iterator[Row]:
        """Lazily, so that a query that asks too much can be stopped early.

        A row has at most one span question. All the other kinds go with the first.
        """
        spans = [question for question in questions if question.kind is Kind.SPAN]
        others = [question for question in questions if question.kind is not Kind.SPAN]
        yield from self._rows(others, spans[0] if spans else None, parts)
        for span in spans[1:]:
            yield from self._rows([], span, parts)

    @abstractmethod
    def _rows(
        self, others: list[Question], span: Question | None, parts: StateParts
    ) -> Iterator[Row]: ...

    def _encode(self, text: str) -> list[int]:
        """A piece of a question, which cannot be cut."""
        if len(text) <= MAX_CHARACTERS:
            (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
            if len(encoding) <= self._window:
                return list(encoding.ids)
        raise TooLong.for_window(self._window)

    def _fit(self, kept: Kept, questions: Sequence[Question], room: int) -> Kept:
        """Cuts the first part that nobody asks about, then the others, to `room` tokens in all.

        `room` has to hold a marker for each part and three for the row too.
        """
        kept = dict(kept)
        read = [role for role in kept if any(role in question.targets for question in questions)]
        unread = [role for role in kept if role not in read]
        excess = 3 + len(kept) + sum(map(len, kept.values())) - room
        for role in unread[:1] + read:
            cut = max(0, min(excess, len(kept[role]) - 1))
            kept[role] = kept[role][: len(kept[role]) - cut]
            excess -= cut
        if excess > 0:
            raise TooLong.for_window(self._window)
        return kept


def uncut(parts: StateParts) -> Kept:
    return {role: range(len(part.tokens)) for role, part in parts.items()}


def find_cuts(wanted: Kept, kept: Kept) -> list[Cut]:
    lengths = (Cut(role, len(wanted[role]), len(kept[role])) for role in wanted)
    return [cut for cut in lengths if cut.kept < cut.wanted]
