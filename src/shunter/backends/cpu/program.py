"""Passes steps to a native program, and its results back."""

import logging
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from shunter.backends.base import Program
from shunter.backends.cpu import _native
from shunter.backends.cpu.adapters import pack_adapter
from shunter.backends.cpu.lowering import Lowering
from shunter.backends.cpu.tables import Tables
from shunter.backends.limits import Limits
from shunter.backends.step import (
    CANCELLED,
    NOT_FINITE,
    NOTHING_TO_DRAW,
    Logprobs,
    Outcome,
    Readout,
    SamplingMetadata,
    Segment,
    StepResult,
    TokenMask,
)
from shunter.errors import LoadError
from shunter.plan import Adapter, Floats, StateKind

log = logging.getLogger(__name__)

UNREADABLE_EXPERT = "An expert that this request needs could not be read from disk."
UNREADABLE_TABLE = "An embedding that this request needs could not be read from disk."

_FAULTS = {
    _native.Fault.UNREADABLE_EXPERT: UNREADABLE_EXPERT,
    _native.Fault.NOT_FINITE: NOT_FINITE,
    _native.Fault.CANCELLED: CANCELLED,
}


class CpuProgram(Program):
    def __init__(
        self, device: _native.Device, lowered: Lowering, limits: Limits, blocks: int
    ) -> None:
        plan = self._plan = lowered.plan
        self.limits = limits
        self.blocks = blocks
        self._metadata = WeakKeyDictionary[SamplingMetadata, _native.SamplingMetadata]()
        self._matrices = lowered.matrices
        self._labels = [*lowered.labels, "Head", "Sampling"]
        self._carried, self._carries_all = lowered.carried, lowered.carries_all
        program = partial(
            _native.Program,
            device,
            hidden=lowered.hidden,
            value_floats=lowered.value_floats,
            input_width=plan.source.width,
            vocabulary=plan.vocab_size,
            context=limits.context,
            route_stride=lowered.route_stride,
        )
        self._native = program(ops=lowered.ops, head=lowered.head)
        for kind, count in limits.pool_sizes(blocks, plan).items():
            self._native.reserve(_native.StateKind[kind.name], count, lowered.state_bytes[kind])
        self._state_bytes = lowered.state_bytes
        self._tables = Tables(plan)

        self.replays = lowered.replays
        self._replayer = program(ops=lowered.replay_ops, head=None)
        self._replayer.share_state(self._native)
        self.drafter: CpuProgram | None = None
        """Works in this one's blocks. Whoever takes it closes it."""
        if lowered.drafter:
            self.drafter = CpuProgram(device, lowered.drafter, replace(limits, slots=0), blocks=0)
            self.drafter._native.share_state(self._native)

    def run(self, segments: Sequence[Segment]) -> StepResult:
        outcomes = [Outcome(rows=self._readout(segment)) for segment in segments]
        described = [
            _fields(
                s,
                self._native_metadata(s.metadata) if outcome.rows is None else outcome.rows,
                self._look_up(s, outcome),
            )
            for s, outcome in zip(segments, outcomes, strict=True)
        ]
        self._tables.check()
        masked = any(segment.mask for segment in segments)
        tokens, failed = self._native.run(described, partial(_masks, segments) if masked else None)

        end = 0
        for segment, outcome in zip(segments, outcomes, strict=True):
            start, end = end, end + segment.outputs
            if outcome.rows is None and segment.metadata:
                outcome.tokens = tokens[start:end]
                if -1 in outcome.tokens:
                    outcome.error = NOTHING_TO_DRAW
                elif segment.metadata.sampling.logprobs is not None:
                    rows = range(start, end)
                    outcome.logprobs = [Logprobs(*self._native.logprobs(row)) for row in rows]
        for index, fault in failed:
            outcomes[index].error = _FAULTS[fault]
        if self._carried:
            self._hand_out(self._carried, segments, outcomes)

        if not (layers := self._plan.expert_layers):
            return StepResult(outcomes)
        routes = np.frombuffer(self._native.routes(), np.int32)
        return StepResult(outcomes, routes.reshape(end, len(layers), layers[0].route.top_k))

    def replay(self, segments: Sequence[Segment]) -> None:
        unread = (
            replace(segment, outputs=0, tentative=False, cancelled=None) for segment in segments
        )
        self._replayer.run([_fields(s, np.empty(0, np.float32), []) for s in unread], None)

    def sample(
        self, metadata: SamplingMetadata, tokens: "array[int]", mask: TokenMask, logits: Floats
    ) -> Outcome:
        native = self._native_metadata(metadata)
        token, scores = self._native.sample(native, tokens, mask, logits)
        if token < 0:
            return Outcome(error=NOTHING_TO_DRAW)
        return Outcome([token], () if metadata.sampling.logprobs is None else [Logprobs(*scores)])

    def read_state(self, kind: StateKind, index: int, into: memoryview | None = None) -> memoryview:
        saved = np.empty(self._state_bytes[kind], np.uint8).data if into is None else into
        self._native.read_state(_native.StateKind[kind.name], index, saved)
        return saved

    def write_state(self, kind: StateKind, index: int, saved: memoryview) -> None:
        self._native.write_state(_native.StateKind[kind.name], index, saved)

    def copy_slot(self, source: int, target: int) -> None:
        self._native.copy_slot(source, target)

    def load_adapter(self, adapter: Adapter) -> _native.Adapter:
        return pack_adapter(adapter, self._matrices)

    def close(self) -> None:
        self._tables.close()
        self._matrices = []
        del self._native, self._replayer

    def start_profile(self) -> None:
        self._native.profile()

    def profile(self) -> dict[str, float]:
        """Seconds in each kind of operation since `start_profile`."""
        seconds: Counter[str] = Counter()
        for label, spent in zip(self._labels, self._native.seconds(), strict=True):
            seconds.update({label: spent})
        return dict(seconds.most_common())

    def _hand_out(
        self,
        carried: tuple[_native.Tape, int],
        segments: Sequence[Segment],
        outcomes: list[Outcome],
    ) -> None:
        tape, width = carried
        rows = np.frombuffer(tape.rows(), np.float32).reshape(-1, width)
        for segment, outcome in zip(segments, outcomes, strict=True):
            count = segment.count if self._carries_all else segment.outputs
            outcome.carried, rows = rows[:count], rows[count:]

    def _look_up(self, segment: Segment, outcome: Outcome) -> list[Floats]:
        try:
            return self._tables.rows(segment)
        except (OSError, LoadError) as error:
            log.error("A row of an embedding table could not be read: %s", error)
            outcome.error = UNREADABLE_TABLE
            return [np.zeros((segment.count, op.width), np.float32) for op in self._plan.lookups]

    def _native_metadata(self, metadata: SamplingMetadata | None) -> _native.SamplingMetadata:
        assert metadata is not None, "a segment that reads out tokens needs it"
        if (native := self._metadata.get(metadata)) is None:
            bans = metadata.banned, metadata.banned_until
            native = self._metadata[metadata] = _native.SamplingMetadata(
                vars(metadata.sampling), metadata.key, metadata.prompt_length, *bans
            )
        return native

    def _readout(self, segment: Segment) -> Floats | None:
        if segment.readout is Readout.TOKENS:
            return None
        head = self._plan.head if segment.readout is Readout.LOGITS else None
        width = head.shape[0] if head else self._plan.hidden.width
        return np.empty((segment.outputs, width), np.float32)


def _fields(
    s: Segment, readout: _native.SamplingMetadata | Floats, lookups: list[Floats]
) -> "_native._SegmentFields":
    return (
        *(s.tokens, s.blocks, s.window_blocks, s.start, s.count, s.outputs, s.origin, s.slot),
        s.embeddings,
        readout,
        s.readout is Readout.LOGITS,
        lookups if s.carried is None else [*lookups, s.carried],
        s.places() if s.images else None,
        s.tentative,
        s.snapshots,
        s.cancelled,
        s.adapter.weights if s.adapter else None,
    )


def _masks(segments: Sequence[Segment]) -> dict[int, TokenMask]:
    return {index: s.mask.result() for index, s in enumerate(segments) if s.mask}
