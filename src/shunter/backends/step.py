"""One pass of a plan over a batch, described completely."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shunter.plan import Floats
from shunter.sampling import Sampling

BLOCK_SIZE = 16
"""Tokens in one KV block."""

NOTHING_TO_DRAW = "No token can be drawn: all are ruled out, or the model's logits are not finite."
NOT_FINITE = "The model computed values that are not finite."
CANCELLED = "The step was given up, as all of its requests had been cancelled."

TokenMask = NDArray[np.int32]
"""Token t is allowed if bit t % 32 of word t // 32 is set. Tokens past its end are not."""


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class SamplingMetadata:
    """All that a sequence's sampler needs, apart from its tokens. Constant for its whole life.

    The token at index i is drawn with the uniform number (splitmix64(key + i * GOLDEN) >> 11)
    / 2**53, where splitmix64 first adds GOLDEN once more. So a draw depends on nothing that came
    before it.
    """

    sampling: Sampling
    key: int
    prompt_length: int
    """Tokens before this index are known: they are scored, not drawn."""
    banned: tuple[int, ...] = ()
    banned_until: int = 0
    """`banned` tokens cannot be drawn for an index below this."""


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    name: str
    digest: bytes
    """See `Adapter.digest`."""
    weights: Any
    """What `Program.load_adapter` gave. They are freed with the last reference."""


class Readout(Enum):
    """What a segment's output rows are turned into."""

    TOKENS = auto()
    LOGITS = auto()
    HIDDEN = auto()


class Embeddings(NamedTuple):
    """Input rows that stand in for tokens, from row `offset` of a segment."""

    offset: int
    rows: Floats


class ImageSpan(NamedTuple):
    """The rows of a sequence that are one image, line by line."""

    start: int
    stop: int
    columns: int


@dataclass(slots=True)
class Segment:
    """The part of one sequence that a step computes: `tokens[start : start + count]`."""

    tokens: array[int]
    """The sequence so far, as 32-bit integers."""
    start: int
    count: int
    outputs: int
    """How many rows, from the segment's end, are read out. Row i yields token i + 1."""
    blocks: array[int]
    """The block table of full state: one for each `BLOCK_SIZE` positions."""
    metadata: SamplingMetadata | None = None
    """Needed to read out tokens."""
    readout: Readout = Readout.TOKENS
    origin: int = 0
    """The index of position 0. It moves when a window slides."""
    slot: int = 0
    """Holds the recurrent state, which starts from zero at position 0."""
    window_blocks: array[int] = field(default_factory=lambda: array("i"))
    """That of windowed state. Entries behind the first row's window may name any block."""
    embeddings: Sequence[Embeddings] = ()
    mask: Future[TokenMask] | None = None
    """For the last row. It is computed beside the forward pass, so wait for it only after."""
    images: Sequence[ImageSpan] = ()
    """All those of the sequence, in order, whether or not they lie in this segment."""
    tentative: bool = False
    """Its slot stays as it was. `Program.replay` then advances that by the rows that are kept."""
    carried: Floats | None = None
    """For a drafter: the `Carried` input of each row."""
    snapshots: Sequence[tuple[int, int]] = ()
    """Rising counts of its rows, each with a slot that is to get the recurrent state after them."""
    cancelled: array[int] | None = None
    """A flag that any thread may set. Once all of a step's are set, it may end with `CANCELLED`."""
    adapter: LoadedAdapter | None = None
    second_text: int | None = None
    """In a pair of texts, the index at which the second begins."""

    def token_types(self) -> NDArray[np.int32]:
        types = np.zeros(self.count, np.int32)
        if self.second_text is not None:
            types[max(self.second_text - self.start, 0) :] = 1
        return types

    def places(self) -> NDArray[np.int32]:
        """For each row: its time, line and column, and how many rows of its image lie ahead.

        In text the first three are equal, and count on by one. An image's time stands still while
        its lines and columns count on, and the text resumes after the larger of those two.
        """
        first, end = self.start, self.start + self.count
        places = np.zeros((self.count, 4), np.int32)
        places[:, :3] = np.arange(first, end)[:, None] - self.origin
        for start, stop, columns in self.images:
            if start < end and first < stop:
                index = np.arange(max(start, first), min(stop, end)) - start
                offsets = -index, index // columns - index, index % columns - index
                places[index + start - first] += np.stack([*offsets, stop - start - 1 - index], 1)
            places[max(stop - first, 0) :, :3] -= (
                stop - start - max((stop - start) // columns, columns)
            )
        return places


class Logprobs(NamedTuple):
    """From the raw logits, before any penalty, bias or temperature."""

    chosen: float
    top: list[tuple[int, float]]
    """Tokens and their log-probabilities, best first."""


@dataclass(slots=True)
class Outcome:
    """What came of one segment. The lists and arrays have one entry per output row."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    rows: Floats | None = None
    """Logits or hidden states."""
    error: str | None = None
    """Set if this segment failed. The others in the step are unharmed."""
    carried: Floats | None = None
    """What a drafter starts from: for every row if it keeps state, or else for the output rows."""


@dataclass(slots=True)
class StepResult:
    outcomes: list[Outcome]
    routes: NDArray[np.int32] | None = None
    """`[output row, expert layer, top_k]` over all segments, valid until the next step."""
