"""Passes steps to a native program, and its results back."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from shunter.backends.base import Capacity
from shunter.backends.cpu import _native
from shunter.backends.cpu.lowering import Lowering
from shunter.backends.step import (
    NOT_FINITE,
    NOTHING_TO_DRAW,
    Draw,
    Embeddings,
    Logprobs,
    Outcome,
    Readout,
    Segment,
    StepResult,
    TokenMask,
)
from shunter.errors import EngineError
from shunter.plan import Floats

UNREADABLE_EXPERT = "An expert that this request needs could not be read from disk."

_FAULTS = {_native.Fault.UNREADABLE_EXPERT: UNREADABLE_EXPERT, _native.Fault.NOT_FINITE: NOT_FINITE}


class CpuProgram:
    streams_experts = False

    def __init__(
        self, device: _native.Device, lowered: Lowering, capacity: Capacity, blocks: int
    ) -> None:
        plan = self._plan = lowered.plan
        self.blocks = blocks
        self._draws: WeakKeyDictionary[Draw, _native.Draw] = WeakKeyDictionary()
        self._labels = [*lowered.labels, "Head", "Sampling"]
        self._native = _native.Program(
            device,
            lowered.ops,
            lowered.head,
            lowered.hidden,
            lowered.value_floats,
            input_width=plan.source.width,
            vocabulary=plan.vocab_size,
            context=capacity.context,
            route_stride=lowered.route_stride,
            paged=lowered.page_bytes > 0,
        )
        self._native.reserve(blocks, lowered.page_bytes, capacity.slots, lowered.slot_bytes)

    def run(self, segments: Sequence[Segment]) -> StepResult:
        outcomes = [Outcome(rows=self._readout(segment)) for segment in segments]
        described = [
            (
                *(s.tokens, s.blocks, s.start, s.count, s.outputs, s.origin, s.slot, s.embeddings),
                self._native_draw(s.draw) if outcome.rows is None else outcome.rows,
                s.readout is Readout.LOGITS,
            )
            for s, outcome in zip(segments, outcomes, strict=True)
        ]
        masked = any(segment.mask for segment in segments)
        tokens, failed = self._native.run(described, partial(_masks, segments) if masked else None)

        end = 0
        for segment, outcome in zip(segments, outcomes, strict=True):
            start, end = end, end + segment.outputs
            if outcome.rows is None and segment.draw:
                outcome.tokens = tokens[start:end]
                if -1 in outcome.tokens:
                    outcome.error = NOTHING_TO_DRAW
                elif segment.draw.sampling.logprobs is not None:
                    rows = range(start, end)
                    outcome.logprobs = [Logprobs(*self._native.logprobs(row)) for row in rows]
        for index, fault in failed:
            outcomes[index].error = _FAULTS[fault]

        if not (layers := self._plan.expert_layers):
            return StepResult(outcomes)
        routes = np.frombuffer(self._native.routes(), np.int32)
        return StepResult(outcomes, routes.reshape(end, len(layers), layers[0].route.top_k))

    def __call__(self, rows: Floats, lengths: Sequence[int]) -> Floats:
        """Runs a stateless plan as a `Function`."""
        parts = np.split(np.ascontiguousarray(rows, np.float32), np.cumsum(lengths)[:-1])
        nothing = array("i")
        segments = [
            Segment(
                nothing,
                start=0,
                count=len(part),
                outputs=len(part),
                blocks=nothing,
                readout=Readout.HIDDEN,
                embeddings=[Embeddings(0, part)],
            )
            for part in parts
        ]
        outcomes = self.run(segments).outcomes
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise EngineError(error)
        return np.concatenate([outcome.rows for outcome in outcomes if outcome.rows is not None])

    def copy_slot(self, source: int, target: int) -> None:
        self._native.copy_slot(source, target)

    def counters(self) -> Mapping[str, float]:
        return {}

    def close(self) -> None:
        del self._native

    def start_profile(self) -> None:
        self._native.profile()

    def profile(self) -> dict[str, float]:
        """Seconds in each kind of operation since `start_profile`."""
        seconds: Counter[str] = Counter()
        for label, spent in zip(self._labels, self._native.seconds(), strict=True):
            seconds.update({label: spent})
        return dict(seconds.most_common())

    def _native_draw(self, draw: Draw | None) -> _native.Draw:
        if draw is None:
            raise ValueError("a segment that reads out tokens needs a draw")
        if draw not in self._draws:
            self._draws[draw] = _convert(draw)
        return self._draws[draw]

    def _readout(self, segment: Segment) -> Floats | None:
        if segment.readout is Readout.TOKENS:
            return None
        head = self._plan.head if segment.readout is Readout.LOGITS else None
        width = head.shape[0] if head else self._plan.hidden.width
        return np.empty((segment.outputs, width), np.float32)


def _masks(segments: Sequence[Segment]) -> dict[int, TokenMask]:
    return {index: s.mask.result() for index, s in enumerate(segments) if s.mask}


def _convert(draw: Draw) -> _native.Draw:
    s = draw.sampling
    return _native.Draw(
        s.temperature,
        min(s.top_k, 1 << 30),
        s.top_p,
        s.min_p,
        s.typical_p,
        s.repetition_penalty,
        s.frequency_penalty,
        s.presence_penalty,
        list(s.logit_bias.items()),
        -1 if s.logprobs is None else s.logprobs,
        draw.key,
        draw.prompt_length,
        draw.banned,
        draw.banned_until,
    )
