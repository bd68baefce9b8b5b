"""Guesses with a smaller model that has the same vocabulary."""

import math
import time
from array import array
from dataclasses import replace

from shunter.backends.base import Program
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE, Outcome, SamplingMetadata, Segment, blocks_for
from shunter.engine.cache.coordinator import StateCache
from shunter.engine.pacing import MIN_ROWS, Pacer
from shunter.engine.sequence import Sequence
from shunter.engine.speculation.proposer import (
    MAX_DRAFTING_SEQUENCES,
    Computed,
    Guess,
    Proposer,
    coupled,
    drawn_guess,
)
from shunter.plan import Plan
from shunter.sampling import Sampling

POOL_TOKENS = 32_768
"""The most context that a draft model holds, over all sequences."""
SNAPSHOTS = 4


def draft_limits(plan: Plan, context: int, target: Limits) -> Limits:
    """What to load a draft model with, whose own window is `context`."""
    context = min(context, target.context, POOL_TOKENS)
    blocks = min(blocks_for(min(2 * context, POOL_TOKENS)), target.blocks or POOL_TOKENS)
    sequences = min(target.sequences, MAX_DRAFTING_SEQUENCES)
    slots = 2 * sequences + SNAPSHOTS if plan.recurrent else 0
    return Limits(
        target.rows, sequences, context, blocks, slots, prefix_caching=target.prefix_caching
    )


class DraftModel(Proposer):
    """Each sequence has a shadow, which shares its tokens and holds this model's state.

    The shadows have a prefix cache of their own. They read only when a guess is wanted, so a
    sequence that gains nothing from guesses pays nothing for them.
    """

    def __init__(self, plan: Plan, program: Program, limits: Limits, vocab_size: int) -> None:
        """`vocab_size` is the target's. Either model's can be padded further than the other's."""
        self._plan = plan
        self._program = program
        self._vocab_size = vocab_size
        self._rows = limits.rows
        self._context = min(limits.context, program.blocks * BLOCK_SIZE)
        # A recurrent model guesses in a copy of its slot. The last slots are for those.
        self._spare_slots = range(limits.slots)[-limits.sequences :]
        own = replace(limits, blocks=program.blocks, slots=limits.slots - len(self._spare_slots))
        self._cache = StateCache(plan, program, own)
        self._pacer = Pacer()
        self._shadows: dict[Sequence, Sequence] = {}
        self._known: dict[Sequence, int] = {}
        """How far each shadow that is guessing had read before it began."""
        # Known beforehand, these times decide whether the first prompt is worth reading.
        self.first_seconds = min(self._rehearse(1) for _ in range(2))
        self._rehearse(min(MIN_ROWS, limits.rows, self._context))

    def backlog(self, sequence: Sequence) -> float:
        if not (shadow := self._shadow(sequence)):
            return math.inf
        return self._pacer.seconds(shadow.computed, shadow.gap) if shadow.gap > BLOCK_SIZE else 0.0

    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        segments: dict[Sequence, Segment] = {}
        rows = self._rows
        for sequence in sequences:
            if rows and (segment := self._segment(sequence, rows)):
                segments[sequence] = segment
                rows -= segment.count
        if not segments:
            return [None] * len(sequences)
        outcomes, _ = self._run([*segments.values()])

        guesses = {}
        for (sequence, segment), outcome in zip(segments.items(), outcomes, strict=True):
            shadow = self._shadows[sequence]
            if outcome.error:
                shadow.error = outcome.error
                continue
            shadow.computed += segment.count
            if not sequence.drafted:
                self._cache.commit(shadow)
            if (guess := drawn_guess(outcome)) and guess.token < self._vocab_size:
                guesses[sequence] = guess
        self._cache.events.pending.clear()
        return [guesses.get(sequence) for sequence in sequences]

    def observe(self, step: list[Computed]) -> None:
        for sequence, known in self._known.items():
            shadow = self._shadows[sequence]
            kept = min(shadow.computed, len(sequence.tokens) - 1)
            shadow.computed = known if self._plan.recurrent else max(known, kept)
        self._known.clear()

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow)
            self._cache.events.pending.clear()

    def purge(self) -> None:
        self._cache.purge()

    def close(self) -> None:
        self._program.close()

    def _run(self, segments: list[Segment]) -> tuple[list[Outcome], float]:
        began = time.perf_counter()
        outcomes = self._program.run(segments).outcomes
        seconds = time.perf_counter() - began
        self._pacer.record(segments, seconds)
        return outcomes, seconds

    def _rehearse(self, rows: int) -> float:
        tokens, blocks = array("i", [0]) * rows, array("i", range(blocks_for(rows)))
        greedy = SamplingMetadata(Sampling(temperature=0), key=0, prompt_length=1)
        return self._run([Segment(tokens, 0, rows, 1, blocks, greedy, window_blocks=blocks)])[1]

    def _shadow(self, sequence: Sequence) -> Sequence | None:
        """None while this model cannot follow the sequence."""
        if sequence.request.media or len(sequence.tokens) > self._context:
            return None
        if not (shadow := self._shadows.get(sequence)):
            shadow = sequence.shadow(coupled(sequence.metadata, self._plan.vocab_size))
            if not self._cache.admit(shadow, ()):
                return None
            self._shadows[sequence] = shadow
        return None if shadow.error else shadow

    def _segment(self, sequence: Sequence, rows: int) -> Segment | None:
        shadow, length = self._shadow(sequence), len(sequence.tokens)
        if not (shadow and shadow.gap and self._cache.grow(shadow, length)):
            return None
        start, shadow.unread = shadow.computed, length - 1
        end = self._cache.chunk_end(shadow, min(length, start + min(rows, self._pacer.rows(start))))
        if max(shadow.tokens[start:end]) >= self._plan.vocab_size:
            shadow.error = "This model cannot read one of the tokens."
            return None
        segment = shadow.segment(end - start)
        if sequence.drafted:
            self._known.setdefault(sequence, start)
            if self._plan.recurrent:
                segment.slot = self._spare_slots[[*self._known].index(sequence)]
                if sequence.drafted == 1:
                    self._program.copy_slot(shadow.slot, segment.slot)
        return segment
