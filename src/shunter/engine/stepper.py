"""Runs one step at a time and turns its results into updates. It has no threads of its own."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from shunter.backends.base import Program
from shunter.backends.limits import Limits
from shunter.backends.step import (
    CANCELLED,
    Logprobs,
    Outcome,
    Readout,
    Segment,
    StepResult,
    TokenMask,
)
from shunter.engine.cache.coordinator import StateCache
from shunter.engine.cache.disk import Store
from shunter.engine.media import MediaEncoder
from shunter.engine.pacing import MIN_ROWS, MIN_STREAMED_ROWS, Pacer
from shunter.engine.progress import report_progress
from shunter.engine.reports import EngineStats
from shunter.engine.request import Constraint, Finish, Request, Update
from shunter.engine.scheduler import Batch, Scheduler
from shunter.engine.sequence import Sequence
from shunter.engine.speculation import Computed, Proposer, Speculator
from shunter.plan import Array, Plan

log = logging.getLogger(__name__)

EXPERT_CACHE_REPORT_STEPS = 64
"""One step's hits and misses would hint at its routes, and so at its tokens. A sum does not."""

REMEMBERED_PROMPTS = 32


class Stepper:
    def __init__(
        self,
        plan: Plan,
        program: Program,
        limits: Limits,
        masker: Executor,
        proposers: Iterable[Proposer],
        store: Store | None = None,
    ) -> None:
        self._program = program
        self._masker = masker
        self._media = MediaEncoder(limits.prefix_caching)
        self._pacer = Pacer(MIN_STREAMED_ROWS if program.streams_experts else MIN_ROWS)
        self.cache = StateCache(plan, program, limits, store)
        self.speculator = Speculator(proposers)
        self.scheduler = Scheduler(
            plan, limits, self.cache, self._media, self._pacer, self.speculator
        )
        self.sequences: dict[Request, Sequence] = {}
        self._given_up: list[Collection[int]] = []
        """The prompts of the last steps that were stopped, newest first."""
        self.totals = self.scheduler.stats
        self._report_expert_cache()

    def add(self, sequences: list[Sequence]) -> None:
        self.sequences.update((sequence.request, sequence) for sequence in sequences)
        self.scheduler.waiting += sequences

    def end(self, request: Request, finish: Finish, error: str | None = None) -> None:
        """Ends a request early. One that has ended already is left alone."""
        if sequence := self.sequences.get(request):
            self._deliver(sequence, Update(request, finish=finish, error=error))

    def interrupt(self, request: Request) -> None:
        """From any thread. A streamed step that runs for none but such requests stops early.

        Not for a prompt that has lost a step in this way already: a client whose timeout is shorter
        than a step would retry for ever.
        """
        sequence = self.sequences.get(request)
        if sequence and request.prompt not in self._given_up:
            sequence.cancelled[0] = 1

    def interrupt_all(self) -> None:
        for sequence in list(self.sequences.values()):
            sequence.cancelled[0] = 1

    def purge(self) -> int:
        self._given_up = []
        self._media.purge()
        self.speculator.purge()
        return self.cache.purge()

    @property
    def busy(self) -> bool:
        return bool(self.sequences or (self.cache.disk and self.cache.disk.busy))

    def step(self) -> None:
        if self.cache.disk:
            self.cache.disk.work(idle=not self.sequences)
        began = time.perf_counter()
        if failed := self._media.work():
            self.end(failed.request, Finish.ERROR, failed.error)
        encoded = time.perf_counter()
        batch = self.scheduler.schedule()
        if not batch:
            self.totals.busy_seconds += encoded - began
            return
        segments = []
        for sequence, segment in batch:
            segments.append(segment)
            if self._program.streams_experts:
                segment.cancelled = sequence.cancelled
            if not sequence.steps:
                report_progress(sequence)
            if (constraint := sequence.request.constraint) and segment.count == sequence.gap:
                segment.mask = self._masker.submit(_mask, sequence, constraint)
                if sequence.drafted:  # Each row's mask follows from the draw before it.
                    segment.readout = Readout.LOGITS

        scheduled = time.perf_counter()
        result = self._program.run(segments)
        ran = time.perf_counter()

        if result.outcomes[0].error == CANCELLED:
            self._give_up(batch)
            return
        self._pacer.record(segments, ran - scheduled)
        self.totals.steps += 1
        if self.totals.steps % EXPERT_CACHE_REPORT_STEPS == 0:
            self._report_expert_cache()
        self._settle(batch, result, ran - scheduled)
        self.totals.schedule_seconds += scheduled - encoded
        self.totals.forward_seconds += ran - scheduled
        self.totals.busy_seconds += time.perf_counter() - began

    def stats(self) -> EngineStats:
        pool, window_pool = self.cache.pool, self.cache.window_pool
        return replace(
            self.totals,
            waiting=len(self.scheduler.waiting),
            running=len(self.scheduler.running),
            blocks=pool.size,
            used_blocks=pool.used,
            cached_blocks=pool.cached,
            evicted_blocks=pool.evictions,
            window_blocks=window_pool.size,
            used_window_blocks=window_pool.used,
            disk=self.cache.disk.counters() if self.cache.disk else {},
            backend=self.totals.backend or self._program.counters(),
        )

    def _report_expert_cache(self) -> None:
        if self._program.streams_experts:
            self.totals.backend = self._program.counters()

    def _give_up(self, batch: Batch) -> None:
        """Their state is void, and the commands that end them come before another step."""
        for sequence, segment in batch:
            if segment.mask:
                segment.mask.result()
            sequence.take_back_draft()
        prompts = [sequence.request.prompt for sequence, _ in batch]
        self._given_up = [*prompts, *self._given_up][:REMEMBERED_PROMPTS]

    def _settle(self, batch: Batch, result: StepResult, seconds: float) -> None:
        """All state comes to match the tokens that are kept, before any is cached or freed."""
        routes = None if result.routes is None else result.routes.copy()
        updates, computed, row = {}, [], 0
        for (sequence, segment), outcome in zip(batch, result.outcomes, strict=True):
            own_routes = None if routes is None else routes[row : row + segment.outputs]
            row += segment.outputs
            if update := self._absorb(sequence, segment, outcome, own_routes):
                updates[sequence] = update
            if sequence.computed > segment.start:
                computed.append(Computed(sequence, segment, outcome))

        began = time.perf_counter()
        if kept := [each.kept() for each in computed if each.segment.tentative]:
            self._program.replay(kept)
        self.speculator.observe(computed, seconds + time.perf_counter() - began)
        for each in computed:
            self.cache.commit(each.sequence)
            report_progress(each.sequence)
        for sequence, update in updates.items():
            if update.error and update.tokens:  # They may end in a stop string, before the fault.
                self._deliver(sequence, replace(update, finish=None, error=None))
                self.end(sequence.request, Finish.ERROR, update.error)
            else:
                self._deliver(sequence, update)

    def _absorb(
        self, sequence: Sequence, segment: Segment, outcome: Outcome, routes: Array | None
    ) -> Update | None:
        """Moves a sequence on by what was computed. None if there is nothing to tell yet."""
        request = sequence.request
        sequence.steps += 1
        if segment.mask:
            segment.mask.result()  # A failed segment may not have waited for it.
        if outcome.error and sequence.drafted:
            # The fault may lie in a guess that would have been rejected. Step again without any.
            sequence.take_back_draft()
            return None
        if error := outcome.error or sequence.error:
            sequence.take_back_draft()
            return Update(request, finish=Finish.ERROR, error=error)

        end = sequence.computed = segment.start + segment.count
        first = end - segment.outputs
        # Output rows that precede a known token score it. The others draw.
        scored = min(segment.outputs, max(0, sequence.prompt_length - 1 - first))
        sequence.prompt_logprobs += outcome.logprobs[:scored]
        if outcome.rows is not None and not sequence.drafted:
            sequence.rows.append(outcome.rows)

        update = None
        if end == len(sequence.tokens):
            update = Update(request, prompt_logprobs=sequence.prompt_logprobs)
            sequence.prompt_logprobs = []
            if request.readout is not Readout.TOKENS:
                update.rows = np.concatenate(sequence.rows)
            if request.max_tokens:
                self._accept(sequence, self._draws(sequence, segment, outcome, scored), update)
                if routes is not None:
                    update.routes = routes[scored : scored + len(update.tokens)]
            else:
                update.finish = Finish.LENGTH
        sequence.unread = max(sequence.unread, sequence.computed)
        return update

    def _draws(
        self, sequence: Sequence, segment: Segment, outcome: Outcome, first: int
    ) -> Iterator[Outcome]:
        """One for each row. Under a constraint, each is made once the one before has been kept."""
        if not (segment.mask and outcome.rows is not None):
            for row in range(first, segment.outputs):
                yield Outcome(outcome.tokens[row : row + 1], outcome.logprobs[row : row + 1])
            return
        constraint = sequence.request.constraint
        assert constraint
        for row, logits in enumerate(outcome.rows):
            mask = _mask(sequence, constraint) if row else segment.mask.result()
            yield self._program.sample(sequence.metadata, sequence.tokens, mask, logits)

    def _accept(self, sequence: Sequence, draws: Iterator[Outcome], update: Update) -> None:
        """Takes drawn tokens for as long as the draft foresaw the ones before them."""
        request, tokens = sequence.request, sequence.tokens
        draft, known, logprobs = sequence.take_back_draft(), len(tokens), list[Logprobs]()
        for guess, draw in zip([*draft, None], draws, strict=True):
            if error := draw.error or sequence.error:
                update.finish, update.error = Finish.ERROR, error
                break
            tokens.append(token := draw.tokens[0])
            logprobs += draw.logprobs
            if token in request.stop_tokens:
                update.finish = Finish.STOP
            elif sequence.generated == request.max_tokens:
                update.finish = Finish.LENGTH
            elif request.constraint and (error := _advance(request.constraint, token)):
                update.finish, update.error = Finish.ERROR, error
            if update.finish or token != guess:
                break
        sequence.computed = len(tokens) - 1
        update.tokens, update.logprobs = tokens[known:].tolist(), logprobs
        self.totals.generated_tokens += len(update.tokens)
        self.totals.drafted_tokens += len(draft)
        self.totals.accepted_draft_tokens += max(0, len(update.tokens) - 1)

    def _deliver(self, sequence: Sequence, update: Update) -> None:
        update.cached_tokens = sequence.cached_tokens
        update.started = sequence.started
        update.steps = sequence.steps
        if update.finish:
            sequence.finished = True
            self.scheduler.remove(sequence)
            del self.sequences[sequence.request]
            if not self.sequences:
                self._report_expert_cache()
            self.totals.finished += 1
        try:
            sequence.listener(update)
        except Exception:  # Nobody is listening any more, which is no reason to stop the others.
            log.exception("A listener failed")
            self.end(sequence.request, Finish.CANCELLED)


def _advance(constraint: Constraint, token: int) -> str | None:
    try:
        constraint.advance(token)
    except Exception as error:  # A grammar's fault must stay with its own request.
        return f"The output constraint failed: {error}"
    return None


def _mask(sequence: Sequence, constraint: Constraint) -> TokenMask:
    try:
        return constraint.mask()
    except Exception as error:  # As for `_advance`. Token 0 is drawn and thrown away.
        sequence.error = f"The output constraint failed: {error}"
        return np.ones(1, np.int32)
