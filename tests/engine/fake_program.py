"""A stand-in for a model whose every token depends on exactly the state that a real one reads.

It keeps its inputs in blocks or a slot, as the segment directs. If the scheduler ever hands a
sequence a wrong, stale or shared block, its tokens stop matching `continuation`.
"""

import json
import zlib
from array import array

import numpy as np

from shunter.backends.step import BLOCK_SIZE, Logprobs, Outcome, StepResult
from shunter.engine.speculation import DraftModel, draft_limits
from shunter.plan import Attention, Embed, Plan, ShortConv, StateKind, Tensor

VOCAB_SIZE = 4  # So small that texts repeat themselves, and drafts both hit and miss.


def next_token(inputs):
    return zlib.crc32(array("i", inputs).tobytes()) % VOCAB_SIZE


def continuation(inputs, max_tokens, stop_tokens=(), window=None):
    inputs, output = list(inputs), []
    while len(output) < max_tokens and not (output and output[-1] in stop_tokens):
        output.append(next_token((inputs + output)[-window if window else 0 :]))
    return output


def fake_plan(full=True, window=None, recurrent=False, windowed_layers=1, whole_images=False):
    table = Tensor.of(np.zeros((VOCAB_SIZE, 1)))
    x = Embed(table)
    for reach in [None] * full + [window] * bool(window) * windowed_layers:
        x = Attention(x, x, x, 1, 1.0, reach, bidirectional_images=whole_images)
    return Plan(ShortConv(x, table) if recurrent else x, table)


class FakeProgram:
    streams_experts = False

    def __init__(self, plan, limits):
        self.plan = plan
        self.blocks = limits.blocks
        self.limits = limits
        sizes = limits.pool_sizes(limits.blocks, plan)
        self.state = {kind: [[None] * BLOCK_SIZE for _ in range(n)] for kind, n in sizes.items()}
        self.slots = self.state[StateKind.RECURRENT]
        self.steps = []

    def run(self, segments):
        assert sum(segment.count for segment in segments) <= self.limits.rows
        assert len(segments) <= self.limits.sequences
        self.steps.append([segment.count for segment in segments])
        # Like a real layer, it stores the rows of every segment before it reads any.
        inputs = [self._store(segment) for segment in segments]
        return StepResult(list(map(self._compute, segments, inputs)))

    def _tables(self, segment):
        yield self.state[StateKind.FULL], segment.blocks
        if self.plan.window:
            yield self.state[StateKind.WINDOWED], segment.window_blocks

    def _store(self, segment):
        inputs = list(segment.tokens[segment.start : segment.start + segment.count])
        for offset, rows in segment.embeddings:
            inputs[offset : offset + len(rows)] = (int(row[0]) for row in rows)
        if self.plan.bidirectional_images:
            end = segment.start + segment.count
            assert not any(image.start < end < image.stop for image in segment.images)
        first = segment.start - segment.origin
        assert first + segment.count <= self.limits.context
        for blocks, table in self._tables(segment):
            for position, value in enumerate(inputs, first):
                blocks[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = value
        return inputs

    def _compute(self, segment, inputs):
        first = segment.start - segment.origin
        seen, *windowed = (
            [value for block in table for value in blocks[block]][: first + segment.count]
            for blocks, table in self._tables(segment)
        )
        for kept in windowed:
            earliest = max(0, first - self.plan.window + 1)
            assert kept[earliest:] == seen[earliest:]
        if self.plan.recurrent:
            assert (self.slots[segment.slot] if first else []) + inputs == seen
            if not segment.tentative:
                self.slots[segment.slot] = seen
            for rows, slot in segment.snapshots:
                assert self.streams_experts and 0 < rows < segment.count
                self.slots[slot] = seen[: first + rows]
        return self._draw(segment, seen)

    def _draw(self, segment, seen):
        ends = range(len(seen) - segment.outputs + 1, len(seen) + 1)
        tokens = [next_token(seen[:end]) for end in ends]
        wanted = segment.metadata.sampling.logprobs is not None
        return Outcome(tokens, [Logprobs(-token, []) for token in tokens] if wanted else ())

    def replay(self, segments):
        for segment in segments:
            kept = segment.tokens[segment.start : segment.start + segment.count]
            self.slots[segment.slot] = self.slots[segment.slot] + list(kept)

    def read_state(self, kind, index, into=None):
        saved = memoryview(bytearray(2000)) if into is None else into
        saved[:] = json.dumps(self.state[kind][index]).encode().ljust(2000)
        return saved

    def write_state(self, kind, index, saved):
        self.state[kind][index] = json.loads(bytes(saved))

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def counters(self):
        return {}

    def close(self):
        pass


class FakeDraft(FakeProgram):
    """Its state must be that of the sequence's tokens. One guess in `period` is wrong."""

    period = 5

    def _draw(self, segment, seen):
        assert seen == list(segment.tokens[: segment.start + segment.count])
        token = (next_token(seen) + (zlib.crc32(bytes(seen)) % self.period == 0)) % VOCAB_SIZE
        return Outcome([token] * segment.outputs, [Logprobs(-0.3, [])] * segment.outputs)


def fake_draft(target, kind=FakeDraft, **state):
    plan = fake_plan(**state)
    limits = draft_limits(plan, target.context - 5, target)
    return DraftModel(plan, kind(plan, limits), limits, VOCAB_SIZE)
