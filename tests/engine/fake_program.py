"""A stand-in for a model whose every token depends on exactly the state that a real one reads.

It keeps its inputs in pages or a slot, as the segment directs. If the scheduler ever hands a
sequence a wrong, stale or shared page, its tokens stop matching `continuation`.
"""

import zlib
from array import array

import numpy as np

from shunter.backends.step import BLOCK_SIZE, Logprobs, Outcome, StepResult
from shunter.plan import Embed, Plan, ShortConv, Tensor

VOCAB_SIZE = 4  # So small that texts repeat themselves, and drafts both hit and miss.


def next_token(inputs):
    return zlib.crc32(array("i", inputs).tobytes()) % VOCAB_SIZE


def continuation(inputs, max_tokens, stop_tokens=(), window=None):
    inputs, output = list(inputs), []
    while len(output) < max_tokens and not (output and output[-1] in stop_tokens):
        output.append(next_token((inputs + output)[-window if window else 0 :]))
    return output


def fake_plan(recurrent=False):
    table = Tensor.of(np.zeros((VOCAB_SIZE, 1)))
    x = Embed(table)
    return Plan(ShortConv(x, table) if recurrent else x, table)


class FakeProgram:
    streams_experts = False

    def __init__(self, blocks, limits):
        self.blocks = blocks
        self.limits = limits
        self.pages = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.slots = [None] * limits.slots
        self.steps = []

    def run(self, segments):
        assert sum(segment.count for segment in segments) <= self.limits.rows
        assert len(segments) <= self.limits.sequences
        self.steps.append([segment.count for segment in segments])
        return StepResult([self._compute(segment) for segment in segments])

    def _compute(self, segment):
        inputs = list(segment.tokens[segment.start : segment.start + segment.count])
        for offset, rows in segment.embeddings:
            inputs[offset : offset + len(rows)] = (int(row[0]) for row in rows)
        first = segment.start - segment.origin
        assert first + segment.count <= self.limits.context
        for position, value in enumerate(inputs, first):
            self.pages[segment.blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] = value
        seen = [value for block in segment.blocks for value in self.pages[block]]
        seen = seen[: first + segment.count]
        if self.limits.recurrent:
            self.slots[segment.slot] = (self.slots[segment.slot] if first else []) + inputs
            assert self.slots[segment.slot] == seen
        ends = range(len(seen) - segment.outputs + 1, len(seen) + 1)
        tokens = [next_token(seen[:end]) for end in ends]
        wanted = segment.draw.sampling.logprobs is not None
        return Outcome(tokens, [Logprobs(-token, []) for token in tokens] if wanted else ())

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def counters(self):
        return {}

    def close(self):
        pass
