"""The encoder's prompt format: a row's questions and its state are one sequence, read both ways.

bos ([Q] question ([O] option)... [ABS]?)... ([E] label)... [SEP_SCHEMA] ([SEG_role] part)... eos
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from tokenizers import Tokenizer

from shunter.checkpoints import Checkpoint
from shunter.checkpoints.documents import read_json
from shunter.decisions.parts import StateParts
from shunter.decisions.prompt_format import Block, Kept, PromptFormat, Row, Scores, find_cuts, uncut
from shunter.decisions.query import Question
from shunter.decisions.rejection import TooLong
from shunter.decisions.state import ROLES
from shunter.errors import LoadError
from shunter.models.vela_heads import UnifiedHeads
from shunter.plan import Floats

_MARKERS = ("[Q]", "[O]", "[ABS]", "[E]", "[SEP_SCHEMA]", *(f"[SEG_{role}]" for role in ROLES))


@dataclass(slots=True)
class _Schema:
    """The start of a row, and where its markers lie."""

    tokens: list[int]
    span: Question | None
    questions: dict[Question, tuple[int, list[int]]] = field(default_factory=dict)
    """The [Q] and the [O]s of each."""
    labels: list[int] = field(default_factory=list)


class UnifiedFormat(PromptFormat):
    def __init__(self, checkpoint: Checkpoint, heads: UnifiedHeads, window: int) -> None:
        super().__init__(_tokenizer_without_markers(checkpoint), window)
        config = checkpoint.config
        self._heads = heads
        self._overlap = config.count("window_overlap", 512, least=0)
        self._bos, self._eos = (config.count(f"{end}_token_id", least=0) for end in ("bos", "eos"))
        self._markers = {name: config.section("marker_ids").count(name) for name in _MARKERS}

    def _rows(
        self, others: list[Question], span: Question | None, parts: StateParts
    ) -> Iterator[Row]:
        schema = self._schema(others, span)
        for wanted, kept in self._windows(schema, parts):
            yield Row([], [self._block(schema, parts, kept)], cuts=find_cuts(wanted, kept))

    def _schema(self, others: list[Question], span: Question | None) -> _Schema:
        schema = _Schema([self._bos], span)

        def add(marker: str, text: str = "") -> int:
            position = len(schema.tokens)
            schema.tokens += self._markers[marker], *self._encode(text)
            if len(schema.tokens) > self._window:
                raise TooLong.for_window(self._window)
            return position

        for question in others:
            position = add("[Q]", question.text)
            schema.questions[question] = position, [add("[O]", e) for e in _entries(question)]
            if question.can_abstain:
                add("[ABS]")
        if span:  # Its instructions are not shown to the model.
            schema.labels = [add("[E]", entry) for entry in _entries(span)]
        return schema

    def _windows(self, schema: _Schema, parts: StateParts) -> Iterator[tuple[Kept, Kept]]:
        """What each should hold, and what of that fits.

        There is one, unless the part that the row is about has to be cut: that is read in slices.
        """
        questions = [*schema.questions, *([schema.span] if schema.span else [])]
        room, whole = self._window - (len(schema.tokens) - 1), uncut(parts)
        fitted = self._fit(whole, questions, room)
        about = schema.span.targets if schema.span else {r for q in questions for r in q.targets}
        role = next(iter(about))
        if len(about) > 1 or fitted[role] == whole[role]:
            yield whole, fitted
            return
        parts[role].require_whole()
        length = len(fitted[role])
        overlap = min(self._overlap, length // 4)
        for start in range(0, len(whole[role]) - overlap, length - overlap):
            sliced = whole | {role: whole[role][start : start + length]}
            yield sliced, self._fit(sliced, questions, room)

    def _block(self, schema: _Schema, parts: StateParts, kept: Kept) -> Block:
        tokens = [*schema.tokens, self._markers["[SEP_SCHEMA]"]]
        segments = {}
        for role, part in parts.items():
            start = len(tokens)
            tokens += self._markers[f"[SEG_{role}]"], *part.excerpt(kept[role])
            segments[role] = range(start, len(tokens))
        return Block([*tokens, self._eos], partial(self._score, schema, parts, kept, segments))

    def _score(
        self,
        schema: _Schema,
        parts: StateParts,
        kept: Kept,
        segments: dict[str, range],
        hidden: Floats,
    ) -> list[Scores]:
        scores = []
        for question, (position, options) in schema.questions.items():
            first, last = segments[question.targets[0]], segments[question.targets[-1]]
            pool = hidden[first.start : last.stop].mean(axis=0)
            logits = self._heads.options(hidden[options], hidden[position], pool)
            scores.append(Scores(question, logits))
        if schema.span:
            (role,) = schema.span.targets
            words = parts[role].words_in(kept[role])
            after_marker = segments[role].start + 1
            positions = parts[role].first_tokens[words] - kept[role].start + after_marker
            logits = self._heads.spans(hidden[positions], hidden[schema.labels])
            scores.append(Scores(schema.span, logits, words))
        return scores


def _entries(question: Question) -> Iterator[str]:
    return (f"{name}: {text}" if text else name for name, text in question.options.items())


def _tokenizer_without_markers(checkpoint: Checkpoint) -> Tokenizer:
    """So that a marker typed by a user is ordinary text."""
    path = checkpoint.path / "tokenizer.json"
    spec = read_json(path) | {"padding": None, "truncation": None}
    try:
        added = spec.get("added_tokens") or []
        spec["added_tokens"] = [token for token in added if token["content"] not in _MARKERS]
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{path} is not a valid tokenizer: {error}") from None
    return tokenizer
