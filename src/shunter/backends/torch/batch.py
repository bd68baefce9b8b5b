"""A step's segments as flat integer arrays, and what a forward pass makes of them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shunter.backends.step import BLOCK_SIZE, Embeddings, Segment
from shunter.plan import Array, Floats

Integers = NDArray[np.int32]


class Rows(NamedTuple):
    """Where each row stands in its sequence: one int32 for each row in every field."""

    token: torch.Tensor
    position: torch.Tensor
    before: torch.Tensor
    """How many rows of its segment precede it."""
    remaining: torch.Tensor
    """How many rows of its segment are left, itself included. 0 marks a row of padding."""
    first_page: torch.Tensor
    """Where its sequence's pages start in `Batch.pages`."""
    cell: torch.Tensor
    """Where its own paged state goes. A page is `BLOCK_SIZE` consecutive cells."""
    slot: torch.Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of one forward pass, on the host."""

    fields: Integers
    """`[field of Rows, row]`."""
    pages: Integers
    """The first cell of each page of each sequence, end to end."""
    given: Sequence[Embeddings]
    """Input that is not looked up by token. Offsets count from the batch's first row."""

    @property
    def size(self) -> int:
        return int(self.fields.shape[1])

    @staticmethod
    def of(segments: Sequence[Segment], keeps_pages: bool = True) -> Batch:
        """Without `keeps_pages`, each row's cell is its own index in the batch."""
        tokens, pages = array("i"), array("i")
        heads: list[int] = []
        given: list[Embeddings] = []
        for segment in segments:
            row, start, count = len(tokens), segment.start, segment.count
            heads += row, count, start - segment.origin, len(pages), segment.slot
            tokens.frombytes(segment.tokens[start : start + count].tobytes())
            if keeps_pages:
                pages.frombytes(segment.blocks.tobytes())
            else:
                pages.extend(range(row, row + count, BLOCK_SIZE))
            if segment.embeddings:
                given += [Embeddings(row + offset, rows) for offset, rows in segment.embeddings]

        table = np.frombuffer(pages, np.int32) * (BLOCK_SIZE if keeps_pages else 1)
        by_segment = np.array(heads, np.int32).reshape(-1, 5).T
        first_row, length, first_position, first_page, slot = by_segment.repeat(by_segment[1], 1)
        before = np.arange(len(tokens), dtype=np.int32) - first_row
        position = first_position + before
        page, within = np.divmod(position, BLOCK_SIZE)
        cell = table[first_page + page] + within
        fields = (tokens, position, before, length - before, first_page, cell, slot)
        return Batch(np.array(fields, np.int32), table, given)

    @staticmethod
    def of_input(rows: Floats, lengths: Sequence[int]) -> Batch:
        """Whole sequences that have input rows and no tokens."""
        segments = [Segment(array("i", [0]) * n, 0, n, n, array("i")) for n in lengths]
        segments[0].embeddings = [Embeddings(0, rows)]
        return Batch.of(segments, keeps_pages=False)


class Hidden(NamedTuple):
    """The result of a forward pass, valid until the next. It may end in rows of padding."""

    states: torch.Tensor
    routes: torch.Tensor | None
    """`[row, expert layer, top_k]`."""


class Forward(Protocol):
    """A plan with its weights and state. Neither method waits for the device."""

    def __call__(self, batch: Batch) -> Hidden: ...

    def logits(self, states: torch.Tensor) -> torch.Tensor: ...


def upload(values: Array, device: torch.device) -> torch.Tensor:
    """Queues a copy. It goes through pinned memory, or the host might wait for earlier work."""
    host = torch.tensor(values)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def download(values: torch.Tensor) -> torch.Tensor:
    """Queues a copy to the host, which holds the values only after the next synchronisation."""
    return values.to("cpu", non_blocking=True)
