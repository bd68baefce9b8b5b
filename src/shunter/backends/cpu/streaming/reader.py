"""Threads that read experts and pack them for the kernels. They hold the GIL for neither."""

import threading
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from shunter.backends.cpu import _native
from shunter.backends.cpu.files import Buffer, Files
from shunter.backends.cpu.weights import fill, row_chunks
from shunter.plan import Mlp, Tensor

WHOLE_BYTES = 2 << 20
"""An expert up to this size goes to one thread, as waking three would cost more than it saves."""


@dataclass(slots=True, eq=False)
class ExpertLoad:
    """One expert on its way from disk into a slot."""

    expert: int
    slot: _native.Mlp
    arrivals: "SimpleQueue[ExpertLoad]"
    """Where it is put once no thread will touch its slot again, whether it failed or not."""
    unfinished: int = 0
    error: Exception | None = None


class _Piece(NamedTuple):
    """Rows of one of an expert's matrices, and where they go."""

    rows: Tensor
    matrix: _native.Matrix
    first_row: int = 0


class ExpertReader:
    """Reads go in order, so the threads finish one large expert together and then the next."""

    def __init__(self, files: Files, device: _native.Device, count: int) -> None:
        self.bytes_read = 0
        self._files = files
        self._device = device
        self._reads: SimpleQueue[tuple[ExpertLoad, list[_Piece]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._work, name=f"shunter-io-{index}", daemon=True)
            for index in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, load: ExpertLoad, source: Mlp) -> None:
        whole = list(map(_Piece, source.matrices, load.slot.matrices))
        small = len(whole) * source.down.nbytes <= WHOLE_BYTES
        if small or (source.gate and source.gate.extents == source.up.extents):
            reads = [whole]
        else:
            reads = [
                [_Piece(rows, matrix, first_row)]
                for tensor, matrix, _ in whole
                for first_row, rows in row_chunks(tensor)
            ]
        load.unfinished = len(reads)
        for pieces in reads:
            self._reads.put((load, pieces))

    def close(self) -> None:
        for _ in self._threads:
            self._reads.put(None)
        for thread in self._threads:
            thread.join()
        self._files.close()

    def _work(self) -> None:
        buffer = Buffer()
        for load, pieces in iter(self._reads.get, None):
            size = 0
            try:
                size = self._bring_in(pieces, buffer)
            except Exception as error:  # Whatever it is, the step must not wait for ever.
                load.error = error
            with self._lock:
                self.bytes_read += size
                load.unfinished -= 1
                if not load.unfinished:
                    load.arrivals.put(load)

    def _bring_in(self, pieces: list[_Piece], buffer: Buffer) -> int:
        # Gate and up can be cut from the same bytes, which are then read once.
        extents = list(dict.fromkeys(e for piece in pieces for e in piece.rows.extents))
        found = dict(zip(extents, self._files.read(extents, buffer), strict=True))
        for rows, matrix, first_row in pieces:
            data = rows.from_bytes([found[extent] for extent in rows.extents])
            fill(self._device, matrix, rows, data, first_row)
        return sum(extent.size for extent in extents)
