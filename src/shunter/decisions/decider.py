"""Takes queries through the engine, many at a time."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from shunter.backends.step import Readout
from shunter.checkpoints import Config
from shunter.decisions.answers import Reply
from shunter.decisions.calibration import Calibration
from shunter.decisions.decoder import DecoderFormat
from shunter.decisions.parts import StatePart, StateParts
from shunter.decisions.prompt_format import Cut, PromptFormat, Row, Scores
from shunter.decisions.query import Kind, Query, Question, read_query
from shunter.decisions.rejection import TooLong
from shunter.decisions.unified import UnifiedFormat
from shunter.engine.readouts import Readouts
from shunter.engine.request import Request
from shunter.errors import EngineError
from shunter.models.model import Decisions
from shunter.models.vela_heads import DecoderHeads, UnifiedHeads
from shunter.runtime import Runtime

MAX_WINDOWS = 32
"""One query may have the model read this many windows' worth of tokens."""
MOST_AT_ONCE = 16
"""Sequences that one query has in the engine."""


@dataclass(frozen=True, slots=True)
class PreparedQuery:
    query: Query
    parts: StateParts
    rows: list[Row]

    @property
    def truncated(self) -> list[str]:
        cut = {cut.role for row in self.rows for cut in row.cuts}
        return [role for role, part in self.parts.items() if role in cut or not part.whole]


class Decision(NamedTuple):
    reply: dict[str, Any]
    truncated: Sequence[str]
    """The parts of the state that some question did not read to their ends."""


class Decider:
    """Use it from one event loop. Cancelling a call to `decide` stops its work."""

    def __init__(self, runtime: Runtime, *names: str) -> None:
        """The model's task must be `Decisions`. Queries must call it by one of `names`."""
        assert isinstance(runtime.model.task, Decisions)
        heads = runtime.model.task.heads
        checkpoint, settings = runtime.checkpoint, runtime.settings
        self._engine = runtime.engine
        self._names = names
        self._calibration = Calibration(
            Config.read(checkpoint.path / "calibration.json"),
            adjusts_nouls=isinstance(heads, DecoderHeads),
        )
        self._format: PromptFormat
        if isinstance(heads, UnifiedHeads):
            self._format = UnifiedFormat(checkpoint, heads, self._engine.context)
        else:
            self._format = DecoderFormat(checkpoint, heads, self._calibration, self._engine.context)

        self._truncates = settings.truncate_state
        self._shares_prefixes = settings.prefix_caching
        self._readouts = Readouts(self._engine, MOST_AT_ONCE)
        # A threaded BLAS would fight the engine for cores, and round by the number that it got.
        threadpool_limits(1, "blas")

    async def decide(self, body: Mapping[str, Any], scope: bytes = b"") -> Decision:
        """Answers an unvalidated query. Only queries of one `scope` share cached state."""
        async with self._readouts.turn():
            prepared = await self._readouts.in_worker(partial(self.prepare, body))
            scores = await self._run(prepared.rows, scope)
            reply = await self._readouts.in_worker(partial(self._reply, prepared, scores))
            return Decision(reply, prepared.truncated)

    def prepare(self, body: Mapping[str, Any]) -> PreparedQuery:
        """Every rejection comes from here, before the model has read anything."""
        query = read_query(body, self._names, self._format.span_heads)
        tokenizer = self._format.tokenizer
        parts = {role: StatePart(text, tokenizer) for role, text in query.state.parts.items()}
        spanned = {each.targets[0] for each in query.questions if each.kind is Kind.SPAN}
        for role in spanned if self._truncates else parts:
            parts[role].require_whole()

        rows, work, limit = [], 0, MAX_WINDOWS * self._engine.context
        for row in self._format.rows(query.questions, parts):
            if row.cuts and not self._truncates:
                raise self._refusal(row.cuts[0])
            rereads = 0 if self._shares_prefixes else max(0, len(row.blocks) - 1)
            work += row.input_tokens + rereads * len(row.prefix)
            if work > limit:
                raise TooLong(
                    f"answering would take more than {limit:,} tokens, the limit for one request: "
                    "shorten the state or ask fewer span questions"
                )
            rows.append(row)
        return PreparedQuery(query, parts, rows)

    def _refusal(self, cut: Cut) -> TooLong:
        return TooLong(
            f"the {cut.role} part of the state would go partly unread: beside the questions and "
            f"any other parts, the {self._engine.context}-token window has room for {cut.kept:,} "
            f"of {cut.wanted:,} tokens. Shorten the state or the questions, or start the server "
            "with --truncate-state",
            "state",
        )

    async def _run(self, rows: Sequence[Row], scope: bytes) -> list[Scores]:
        """The prefix cache is the fork: the first block leaves the state that the rest resume."""
        blocks = {
            Request(
                array("i", row.prefix + block.tokens[: block.needed]),
                max_tokens=0,
                scope=scope,
                readout=Readout.HIDDEN,
                readout_from=len(row.prefix),
            ): block
            for row in rows
            for block in row.blocks
        }
        scored = await self._readouts.read([*blocks], lambda each, x: blocks[each].score(x))
        return [each for of_block in scored for each in of_block]

    def _reply(self, prepared: PreparedQuery, scores: Sequence[Scores]) -> dict[str, Any]:
        windows: defaultdict[Question, list[Scores]] = defaultdict(list)
        for each in scores:
            if not np.isfinite(each.logits).all():
                raise EngineError("The model's logits are not finite.")
            windows[each.question].append(each)
        reply = Reply(self._calibration, prepared.parts)
        for question in prepared.query.questions:
            head = self._format.span_head(question) if question.kind is Kind.SPAN else None
            reply.add(question, windows[question], head)
        return reply.finish(prepared.query.model, sum(row.input_tokens for row in prepared.rows))
