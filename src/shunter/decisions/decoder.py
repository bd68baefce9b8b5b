"""The decoder's prompt format: the state is a prefix, and each question a block that continues it.

A causal model cannot label a word before it has seen the labels, so a span question's block repeats
its target after them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from shunter.checkpoints import Checkpoint
from shunter.decisions.calibration import HALLUCINATION, Calibration
from shunter.decisions.documents import as_text
from shunter.decisions.parts import StatePart, StateParts
from shunter.decisions.prompt_format import Block, Kept, PromptFormat, Row, Scores, find_cuts, uncut
from shunter.decisions.query import SPAN_HEADS, Kind, Question
from shunter.decisions.rejection import TooLong
from shunter.decisions.routing import choose_head, means_hallucination
from shunter.decisions.state import ROLES
from shunter.models.vela_heads import DecoderHeads
from shunter.plan import Array, Floats

LONGEST_COPY = 2048
"""A longer target is read in windows."""
WINDOW_TOKENS = 1800
WINDOW_STRIDE = 1536
LEAST_BUDGET = 64

_ABSTAIN = ("[ABS]", "None of the shown options applies.")
_SELECT = "\n\nSelect {} supported by the context and instructions.\nDecision:"
_ENDINGS: dict[str, str] = {
    Kind.CHOICE: _SELECT.format("the single option best"),
    Kind.SCORE: _SELECT.format("the single option best"),
    Kind.SET: _SELECT.format("every option"),
    Kind.SPAN: "\n\nMark every span of the target text that carries one of the labels.\nSpans:",
}


@dataclass(frozen=True, slots=True)
class _Asked:
    """A question as tokens."""

    question: Question
    opening: list[int]
    """Its heading, then its options or labels."""
    bounds: list[int]
    """Where in `opening` the heading ends, and then each option."""
    ending: list[int]

    @property
    def cost(self) -> int:
        """Against a row's budget, in which each option counts one token more than it has."""
        if self.question.kind is Kind.SPAN:
            return len(self.opening) - self.bounds[0] + len(self.bounds) - 1
        return len(self.opening) + len(self.ending) + len(self.bounds)


class DecoderFormat(PromptFormat):
    def __init__(
        self, checkpoint: Checkpoint, heads: DecoderHeads, calibration: Calibration, window: int
    ) -> None:
        super().__init__(checkpoint.vocabulary().tokenizer, window)
        self._heads = heads
        self._broad = heads.broad if calibration.broad else None
        self.span_heads = SPAN_HEADS if self._broad else SPAN_HEADS[:1]
        self._calibration = calibration
        self._start = self._encode("Context:\n")
        self._open = {role: self._encode(f'<segment role="{role}">\n') for role in ROLES}
        self._close = self._encode("\n</segment>\n")
        self._text = self._encode("\n\nText:\n")

    def span_head(self, question: Question) -> str:
        return choose_head(question, self._calibration) if self._broad else "router"

    def _rows(
        self, others: list[Question], span: Question | None, parts: StateParts
    ) -> Iterator[Row]:
        whole, asked = uncut(parts), []
        for question in [*others, span] if span else others:
            asked.append(self._ask(question))
            if sum(each.cost for each in asked) > max(self._window, LEAST_BUDGET):
                raise TooLong.for_window(self._window)
        yield self._row(asked, parts, whole)
        if span and len(whole[role := span.targets[0]]) > LONGEST_COPY:
            for window in _windows(parts[role]):
                yield self._row(asked[-1:], parts, whole | {role: window})

    def _ask(self, question: Question) -> _Asked:
        task, span = question.kind.task, question.kind is Kind.SPAN
        options = [*question.options.items(), *([_ABSTAIN] if question.can_abstain else [])]
        # The router knows hallucinations by one name only.
        renamed = span and means_hallucination(question) and HALLUCINATION not in question.options
        if renamed and self.span_head(question) == "router":
            options = [(HALLUCINATION, self._calibration.hallucination_description)]
        tag, title = ("label", "Labels") if span else ("option", "Options")
        tokens = self._encode(
            f"\n\nTask type: {task}\nTarget: {', '.join(question.targets)}\n"
            f"Question:\n{question.text}\n{title}:"
        )
        bounds = [len(tokens)]
        for name, description in options:
            entry = as_text({"description": description, "key": name})
            tokens += self._encode(f"\n<{tag}>\n{entry}\n</{tag}>")
            bounds.append(len(tokens))
        return _Asked(question, tokens, bounds, self._encode(_ENDINGS[task]))

    def _row(self, asked: list[_Asked], parts: StateParts, wanted: Kept) -> Row:
        kept = self._fit(wanted, [each.question for each in asked], self._room(asked, wanted))
        prefix = list(self._start)
        for role, part in parts.items():
            prefix += *self._open[role], *part.excerpt(kept[role]), *self._close
        blocks, idle = [], 0
        for each in asked:
            role = each.question.targets[0]
            if each.question.kind is not Kind.SPAN:
                blocks.append(Block(each.opening + each.ending, partial(self._score_options, each)))
            elif len(wanted[role]) <= LONGEST_COPY:
                blocks.append(self._span_block(each, parts[role], kept[role]))
            else:
                idle = len(each.opening) + len(each.ending)
        # The least budget admits rows that are longer than the model's window.
        if any(len(prefix) + len(block.tokens) > self._window for block in blocks):
            raise TooLong.for_window(self._window)
        # A row with no block is only counted: its question is answered from the windows.
        return Row(prefix, blocks, idle, find_cuts(wanted, kept) if blocks else ())

    def _room(self, asked: list[_Asked], wanted: Kept) -> int:
        frame = len(self._start) + sum(len(self._open[role]) + len(self._close) for role in wanted)
        if (last := asked[-1]).question.kind is Kind.SPAN:
            (role,) = last.question.targets
            frame += last.bounds[0] + len(last.ending)
            if len(wanted[role]) <= LONGEST_COPY:
                frame += len(self._text) + len(self._open[role]) + len(self._close)
                frame += min(len(wanted[role]), max(0, self._window - frame) // 2)
        return max(LEAST_BUDGET, self._window - frame) - sum(each.cost for each in asked)

    def _span_block(self, asked: _Asked, part: StatePart, kept: range) -> Block:
        before = asked.opening + self._text + self._open[asked.question.targets[0]]
        words = part.words_in(kept)
        positions = part.first_tokens[words] - kept.start + len(before)
        tokens = [*before, *part.excerpt(kept), *self._close, *asked.ending]
        needed = int(positions.max(initial=0)) + 1
        return Block(tokens, partial(self._score_words, asked, words, positions), needed)

    def _score_options(self, asked: _Asked, hidden: Floats) -> list[Scores]:
        question = asked.question
        # The abstain slot shapes what the model reads, but its own logit is not used.
        last_tokens = [end - 1 for end in asked.bounds[1 : 1 + len(question.options)]]
        logits = self._heads.options(hidden[last_tokens], hidden[-1])
        if question.kind is Kind.SET:
            logits += self._heads.set_bias
        return [Scores(question, logits)]

    def _score_words(
        self, asked: _Asked, words: slice, positions: Array, hidden: Floats
    ) -> list[Scores]:
        if not len(positions):
            return []
        head = self._heads.router
        if self._broad and self.span_head(asked.question) == "broad":
            head = self._broad
        labels = np.stack([hidden[start:end].mean(axis=0) for start, end in pairwise(asked.bounds)])
        return [Scores(asked.question, head(hidden[positions], labels), words)]


def _windows(part: StatePart) -> Iterator[range]:
    """Overlapping slices that begin and end at a word wherever they can."""
    starts, length = part.first_tokens, len(part.tokens)
    if not len(starts):
        return
    start = int(starts[0])
    while start + WINDOW_TOKENS < length:
        inside = starts[part.words_in(range(start + 1, start + WINDOW_TOKENS))]
        end = int(inside[-1]) if len(inside) else start + WINDOW_TOKENS
        yield range(start, end)
        overlap = starts[part.words_in(range(start + WINDOW_STRIDE, end))]
        start = int(overlap[0]) if len(overlap) else end
    yield range(start, length)
