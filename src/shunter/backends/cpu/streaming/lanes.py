"""Threads that read experts and pack them for the kernels. They hold the GIL for neither."""

import threading
from dataclasses import dataclass
from queue import SimpleQueue

from shunter.backends.cpu import _native
from shunter.backends.cpu.streaming.files import Buffer, Files
from shunter.backends.cpu.weights import _chunks as chunks
from shunter.backends.cpu.weights import fill
from shunter.plan import Mlp, Tensor


@dataclass(slots=True, eq=False)
class Load:
    """One expert on its way from disk into a slot."""

    expert: int
    slot: _native.Mlp
    arrivals: "SimpleQueue[Load]"
    """Where it is put once no lane will touch its slot again, whether it failed or not."""
    unfinished: int = 0
    error: Exception | None = None


_Piece = tuple[Load, _native.Matrix, int, Tensor]
"""Rows of one of a load's matrices: where they go, from which row on, and what they are."""


class Lanes:
    """Pieces are taken in order, so the lanes finish one expert together and then the next."""

    def __init__(self, files: Files, device: _native.Device, count: int) -> None:
        self.bytes_read = 0
        self._files = files
        self._device = device
        self._pieces: SimpleQueue[_Piece | None] = SimpleQueue()
        self._tally = threading.Lock()
        self._threads = [
            threading.Thread(target=self._work, name=f"shunter-lane-{lane}", daemon=True)
            for lane in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, load: Load, source: Mlp) -> None:
        targets = load.slot.gate, load.slot.up, load.slot.down
        pieces = [
            (load, matrix, first_row, rows)
            for tensor, matrix in zip(source.matrices, targets, strict=True)
            for first_row, rows in chunks(tensor)
        ]
        load.unfinished = len(pieces)
        for piece in pieces:
            self._pieces.put(piece)

    def close(self) -> None:
        for _ in self._threads:
            self._pieces.put(None)
        for thread in self._threads:
            thread.join()
        self._files.close()

    def _work(self) -> None:
        buffer = Buffer()
        for load, matrix, first_row, rows in iter(self._pieces.get, None):
            size = 0
            try:
                parts = self._files.read(rows.extents, buffer)
                size = sum(part.size for part in parts)
                fill(self._device, matrix, rows.dtype, rows.from_bytes(parts), first_row)
            except Exception as error:  # Whatever it is, the step must not wait for ever.
                load.error = error
            with self._tally:
                self.bytes_read += size
                load.unfinished -= 1
                if not load.unfinished:
                    load.arrivals.put(load)
