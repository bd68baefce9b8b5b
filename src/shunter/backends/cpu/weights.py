"""Finds each matrix room, and packs it for the kernels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from shunter.backends.base import Progress
from shunter.backends.cpu import _native
from shunter.backends.cpu.formats import Formats
from shunter.plan import DType, Mlp, Plan, Tensor

ARENA_BYTES = 1 << 30
CHUNK_BYTES = 2 << 20
"""Matrices are read this much at a time, so loading needs little beyond the packed weights."""


class ResidentWeights:
    """Lays matrices out in the order in which they are asked for, which is the order of use."""

    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self._placed: dict[Tensor, _native.Matrix] = {}
        self._unfilled: list[tuple[Tensor, _native.Matrix]] = []
        self._arena = _native.Memory(0)
        self._size = self._used = 0
        self.nbytes = 0
        self.matrices: list[tuple[Tensor, _native.Matrix]] = []
        """All that have been loaded."""

    def matrix(self, tensor: Tensor) -> _native.Matrix:
        if tensor not in self._placed:
            self._placed[tensor] = self._formats.place(tensor, *self._allocate(tensor))
            self._unfilled.append((tensor, self._placed[tensor]))
        return self._placed[tensor]

    def head(self, tensor: Tensor, softcap: float) -> _native.Head:
        return _native.Head(self.matrix(tensor), self._formats.eight_bits_or_more, softcap)

    def mlp(self, mlp: Mlp) -> _native.Mlp:
        placed = self._formats.place_mlp(mlp, *self._allocate(*mlp.matrices))
        self._unfilled += zip(mlp.matrices, placed.matrices, strict=True)
        return placed

    def supplied(self, op: _native.Op) -> _native.Op:
        """Given each operation once its matrices have been placed. Returns what to run."""
        return op

    def load(self, device: _native.Device, threads: int, progress: Progress | None) -> None:
        """Reads and packs everything placed so far. Until then it takes up no memory."""
        unfilled, self._unfilled = self._unfilled, []
        _load(unfilled, device, threads, progress)
        self.matrices += unfilled

    def _allocate(self, *tensors: Tensor) -> tuple[_native.Memory, int]:
        size = self._formats.packed_bytes(*tensors)
        if self._used + size > self._size:
            self._size, self._used = max(size, ARENA_BYTES), 0
            self._arena = _native.Memory(self._size)
        offset = self._used
        self._used += -(-size // 64) * 64
        self.nbytes += size
        return self._arena, offset


class TransientWeights(ResidentWeights):
    """Reads an operation's matrices just before it runs, over those of the one before.

    Only the head stays, so a step takes the memory of that and of the largest operation.
    """

    def __init__(self, plan: Plan, formats: Formats, device: _native.Device, threads: int) -> None:
        super().__init__(formats)
        self._load = partial(_load, device=device, threads=threads, progress=None)
        self._kept = ResidentWeights(formats)
        # Only address space, and enough for any operation.
        self._size = sum(DType.F32.nbytes(tensor.size) for tensor in plan.tensors) + ARENA_BYTES
        self._arena = _native.Memory(self._size)

    def head(self, tensor: Tensor, softcap: float) -> _native.Head:
        return self._kept.head(tensor, softcap)

    def supplied(self, op: _native.Op) -> _native.Op:
        unfilled, self._unfilled = self._unfilled, []
        self._placed.clear()
        self._used = 0
        return _native.prepared(partial(self._load, unfilled), op) if unfilled else op

    def load(self, device: _native.Device, threads: int, progress: Progress | None) -> None:
        self._kept.load(device, threads, progress)


def _load(
    matrices: Sequence[tuple[Tensor, _native.Matrix]],
    device: _native.Device,
    threads: int,
    progress: Progress | None,
) -> None:
    chunks = [
        (matrix, first, part) for tensor, matrix in matrices for first, part in _row_chunks(tensor)
    ]

    def load_chunk(chunk: tuple[_native.Matrix, int, Tensor]) -> int:
        matrix, first, part = chunk
        (gain,), data = part.gains, part.read().view(np.uint8)
        matrix.fill(device, first, _native.FORMATS[part.dtype.name], data, gain)
        return part.nbytes

    done, total = 0, sum(part.nbytes for _, _, part in chunks)
    with ThreadPoolExecutor(min(threads, 8)) as pool:
        for size in pool.map(load_chunk, chunks):
            done += size
            if progress:
                progress(done, total)


def _row_chunks(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    if not tensor.narrowable:
        yield 0, tensor
        return
    rows = tensor.shape[0]
    panels = -(-rows // _native.PANEL_ROWS)
    step = max(1, CHUNK_BYTES * panels // tensor.nbytes) * _native.PANEL_ROWS
    for first in range(0, rows, step):
        yield first, tensor.rows(first, min(rows, first + step))
