"""Decides what each step computes.

There is one rule: each sequence has tokens known and tokens computed, and a step's budget of rows
closes the gap, decoding first. Chunked prefill, prefix hits, pre-emption, sliding windows and
speculation only ever move one of the two numbers.
"""

import time
from collections import deque

from shunter.backends.limits import Limits
from shunter.backends.step import Segment
from shunter.engine.cache.coordinator import StateCache
from shunter.engine.media import MediaEncoder
from shunter.engine.pacing import Pacer
from shunter.engine.reports import EngineStats
from shunter.engine.sequence import Sequence
from shunter.engine.speculation import Speculator
from shunter.plan import Plan

Batch = list[tuple[Sequence, Segment]]


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        limits: Limits,
        cache: StateCache,
        media: MediaEncoder,
        pacer: Pacer,
        speculator: Speculator,
    ) -> None:
        self._bidirectional_images = plan.bidirectional_images
        self._recurrent = plan.recurrent
        self._limits = limits
        self._cache = cache
        self._media = media
        self._pacer = pacer
        self._speculator = speculator
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. The oldest is never pre-empted and fits alone, so every request ends."""
        self.stats = EngineStats()
        """The running totals, which the stepper adds to as well."""

    def schedule(self) -> Batch:
        self._make_room()
        decoding = [each for each in self.running if each.gap == 1 and each.generated]
        batch = [(each, self._segment(each, 1)) for each in decoding[: self._limits.rows]]
        self._add_prompts(batch, self._limits.rows - len(batch))
        if batch and len(decoding) == len(self.running) and self._limits.draft:
            self._add_drafts(batch)
        return batch

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        self._media.release(sequence)
        self._speculator.release(sequence)

    def _make_room(self) -> None:
        """Gives each running sequence room for its next step, at the youngest's expense."""
        for sequence in self.running:  # Pre-emption shortens the list from its far end.
            if self._slide(sequence):
                self._cache.restart(sequence)
            while not self._cache.grow(sequence, len(sequence.tokens)):
                victim = self.running.pop()
                self._cache.release(victim)
                self._speculator.release(victim)
                self.waiting.appendleft(victim)
                self.stats.preempted += 1
                if victim is sequence:
                    return

    def _slide(self, sequence: Sequence) -> bool:
        """Moves the window of a sequence that has outgrown it, which voids all of its state."""
        origin = len(sequence.tokens) - self._limits.context
        if origin <= sequence.origin:
            return False
        sequence.origin = origin
        return True

    def _add_prompts(self, batch: Batch, budget: int) -> None:
        pacer = self._pacer if batch else None
        reading = deque(each for each in self.running if each.gap > 1 or not each.generated)
        taken, room = 0, budget
        while budget > taken and (sequence := reading.popleft() if reading else self._admit()):
            if pacer and not sequence.origin:
                budget = min(budget, pacer.rows(sequence.computed))
            start = sequence.computed
            end = self._cache.chunk_end(sequence, start + min(sequence.gap, budget - taken))
            if self._bidirectional_images:
                end = _around_images(sequence, end, start + room - taken)
            if end <= start:
                return  # It needs a step with more room. Letting shorter ones pass could starve it.
            if sequence.request.media:
                end = self._media.ready_until(sequence, end)
            if end > start:
                batch.append((sequence, self._segment(sequence, end - start)))
                taken += end - start

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return None
        sequence = self.waiting[0]
        self._slide(sequence)
        if not self._cache.admit(sequence, self.running):
            return None
        self.running.append(self.waiting.popleft())
        self.stats.peak_running = max(self.stats.peak_running, len(self.running))
        if not sequence.started:
            sequence.started = time.monotonic()
            sequence.cached_tokens = sequence.computed - sequence.origin
            self.stats.prompt_tokens += sequence.prompt_length
            self.stats.cached_prompt_tokens += sequence.cached_tokens
        return sequence

    def _segment(self, sequence: Sequence, count: int) -> Segment:
        segment, start = sequence.segment(count), sequence.computed
        segment.snapshots = self._cache.stage(sequence, start + count)
        if sequence.request.media and start < sequence.prompt_length:
            segment.embeddings = self._media.embeddings(sequence, start, start + count)
        return segment

    def _add_drafts(self, batch: Batch) -> None:
        """Appends guessed tokens, which the step's results confirm or take away again."""
        sequences = [sequence for sequence, _ in batch]
        self._speculator.draft(sequences, self._limits.rows, self._make_room_for_guess)
        for sequence, segment in batch:
            segment.count = segment.outputs = sequence.gap
            segment.tentative = self._recurrent and sequence.drafted > 0

    def _make_room_for_guess(self, sequence: Sequence) -> bool:
        end = len(sequence.tokens) + 1
        return (
            sequence.drafted < self._limits.draft
            and sequence.generated + 1 < sequence.request.max_tokens
            and end <= self._limits.context
            and self._cache.chunk_end(sequence, end) == end
            and self._cache.grow(sequence, end)
        )


def _around_images(sequence: Sequence, end: int, limit: int) -> int:
    """Moves a chunk's end out of an image: past it if the chunk starts there, or else before it.

    A prefix hit may start a chunk within an image, as the cached rows have seen all of it.
    """
    for start, stop, _ in sequence.images:
        if start < end < stop:
            return stop if start <= sequence.computed and stop <= limit else start
    return end
