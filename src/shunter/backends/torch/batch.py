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
from shunter.plan import Array, Lookup, Mixer, StateKind, TypeLookup

Integers = NDArray[np.int32]


class Rows(NamedTuple):
    """Where each row stands in its sequence: one int32 for each row in every field."""

    token: torch.Tensor
    position: torch.Tensor
    before: torch.Tensor
    """How many rows of its segment precede it."""
    remaining: torch.Tensor
    """How many rows of its segment are left, itself included. 0 marks a row of padding."""
    table_start: torch.Tensor
    """Where its sequence's block table starts in `Batch.block_tables`."""
    cell: torch.Tensor
    """Where its own state goes. A block is `BLOCK_SIZE` consecutive cells."""
    window_table_start: torch.Tensor
    window_cell: torch.Tensor
    slot: torch.Tensor
    token_type: torch.Tensor
    time: torch.Tensor
    """This field and those below are `Segment.places`."""
    line: torch.Tensor
    column: torch.Tensor
    ahead: torch.Tensor

    def coordinates(self) -> torch.Tensor:
        return torch.stack([self.time, self.line, self.column], 1)

    def seen_by(self, op: Mixer) -> Rows:
        """With `table_start` and `cell` for the mixer's own kind of state."""
        if op.state is not StateKind.WINDOWED:
            return self
        return self._replace(table_start=self.window_table_start, cell=self.window_cell)


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of one forward pass, on the host."""

    fields: Integers
    """`[field of Rows, row]`."""
    block_tables: Integers
    """The first cell of each block of each table, end to end."""
    given: Sequence[Embeddings]
    """Input that is not looked up by token. Offsets count from the batch's first row."""
    segments: Sequence[Segment]

    @property
    def size(self) -> int:
        return int(self.fields.shape[1])

    @staticmethod
    def of(segments: Sequence[Segment], keeps_state: bool) -> Batch:
        """Where no state is kept, each row's cell is its own index in the batch."""
        tokens, blocks = array("i"), array("i")
        heads: list[int] = []
        given: list[Embeddings] = []
        for segment in segments:
            row, start, count, table = len(tokens), segment.start, segment.count, len(blocks)
            tokens.frombytes(segment.tokens[start : start + count].tobytes())
            blocks.extend(segment.blocks if keeps_state else range(row, row + count, BLOCK_SIZE))
            window_table = len(blocks) if segment.window_blocks else table
            blocks.extend(segment.window_blocks)
            heads += row, count, start - segment.origin, table, window_table, segment.slot
            if segment.embeddings:
                given += [Embeddings(row + offset, rows) for offset, rows in segment.embeddings]

        cells = np.frombuffer(blocks, np.int32) * (BLOCK_SIZE if keeps_state else 1)
        by_segment = np.array(heads, np.int32).reshape(-1, 6).T
        first_row, length, first_position, *tables, slot = by_segment.repeat(by_segment[1], 1)
        before = np.arange(len(tokens), dtype=np.int32) - first_row
        positions = first_position + before
        block, within = np.divmod(positions, BLOCK_SIZE)
        by_kind = (field for table in tables for field in (table, cells[table + block] + within))
        places = np.array([positions, positions, positions, np.zeros_like(positions)])
        types = np.zeros_like(positions)
        for segment, row in zip(segments, by_segment[0].tolist(), strict=True):
            if segment.second_text is not None:
                types[row : row + segment.count] = segment.token_types()
            if segment.images:
                places[:, row : row + segment.count] = segment.places().T
        fields = tokens, positions, before, length - before, *by_kind, slot, types, *places
        return Batch(np.array(fields, np.int32), cells, given, segments)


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


def with_given(x: torch.Tensor, given: Sequence[Embeddings]) -> torch.Tensor:
    """Writes the `given` rows over those of `x`."""
    for offset, rows in given:
        x[offset : offset + len(rows)] = upload(rows, x.device)
    return x


def looked_up(op: Lookup, rows: Rows, given: Sequence[Embeddings]) -> torch.Tensor:
    """For each row, the index of its row of the table."""
    if op.by_position:
        return rows.position
    if isinstance(op, TypeLookup):
        return rows.token_type
    if op.image_token is None or not given:
        return rows.token
    tokens = rows.token.clone()
    for offset, part in given:
        tokens[offset : offset + len(part)] = op.image_token
    return tokens


def download(values: torch.Tensor) -> torch.Tensor:
    """Queues a copy to the host, which holds the values only after the next synchronisation."""
    return values.to("cpu", non_blocking=True)
