"""Supplies each step with the rows of its plan's look-up tables."""

from array import array
from collections.abc import Sequence

import numpy as np

from shunter.backends.cpu.files import Files
from shunter.backends.step import Segment
from shunter.plan import DType, Floats, Lookup, NgramLookup, Plan, TypeLookup


class Tables:
    """A table of tokens can be gigabytes, of which a step needs a few rows, so it stays on disk.

    Reads go through the page cache, where the rows of common tokens stay while memory is free.
    """

    def __init__(self, plan: Plan) -> None:
        self._lookups = plan.lookups
        self._held = {op: op.table.floats() for op in plan.lookups if not _on_disk(op)}
        extents = (each for op in plan.lookups if _on_disk(op) for each in op.table.extents)
        self._files = Files(extents, direct=False)

    def rows(self, segment: Segment) -> list[Floats]:
        """Of each table. Raises `OSError` if they cannot be read, and `LoadError` if damaged."""
        return [self._rows(op, segment) for op in self._lookups]

    def check(self) -> None:
        """Raises `EngineError` if what has been read may not be what was loaded."""
        self._files.check()

    def close(self) -> None:
        self._files.close()

    def _rows(self, op: Lookup, segment: Segment) -> Floats:
        if op.by_position:
            return self._held[op][segment.start - segment.origin :][: segment.count]
        if isinstance(op, TypeLookup):
            return self._held[op][segment.token_types()]
        if isinstance(op, NgramLookup):
            indices = op.rows(segment.tokens, segment.start, segment.count).ravel().tolist()
            return self._take(op, indices).reshape(segment.count, op.width)
        tokens = segment.tokens[segment.start : segment.start + segment.count]
        if op.image_token is not None:
            for offset, rows in segment.embeddings:
                tokens[offset : offset + len(rows)] = array("i", [op.image_token]) * len(rows)
        return self._take(op, tokens)

    def _take(self, op: Lookup, indices: Sequence[int]) -> Floats:
        if op in self._held:
            return self._held[op][indices]
        rows = {index: op.table.rows(index, index + 1) for index in set(indices)}
        self._files.expect(extent for row in rows.values() for extent in row.extents)
        stored = {
            index: row.from_bytes(self._files.read(row.extents)) for index, row in rows.items()
        }
        return op.table.floats_of(np.concatenate([stored[index] for index in indices]))


def table_bytes(plan: Plan, rows: int) -> int:
    """The tables that are held, and a step's rows as stored, as floats and on their way there."""
    held = sum(op.table.size for op in plan.lookups if not _on_disk(op))
    return DType.F32.nbytes(held + 3 * rows * sum(op.width for op in plan.lookups))


def _on_disk(op: Lookup) -> bool:
    return not (op.by_position or isinstance(op, TypeLookup)) and op.table.narrowable
