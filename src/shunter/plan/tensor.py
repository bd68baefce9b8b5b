"""Weights as a plan sees them: a name, a type, a shape and a way to get the bytes later."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from shunter.errors import LoadError
from shunter.plan.arrangement import Arrangement
from shunter.plan.dtypes import Array, DType, Floats
from shunter.plan.extent import Extent

_placeholders = ContextVar("placeholders", default=False)
_FLOAT_FILLER = 0x3F
"""Repeated, it is a number near 1 in every width, and so can stand for a scale or a divisor."""


@contextmanager
def placeholder_values() -> Iterator[None]:
    """Tensors whose files are absent can be read meanwhile, to work out a model's sizes."""
    token = _placeholders.set(True)
    try:
        yield
    finally:
        _placeholders.reset(token)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A lazy row-major array. Slicing and rearranging it read nothing.

    Tensors compare by identity: a back end stores one that a plan uses twice only once.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]
    """The bytes that it is made from."""
    assemble: Callable[..., Array] | None = None
    """Makes it from one byte array per extent. None if its only extent holds it as it is."""
    narrow: Callable[[int, int], Tensor] | None = None
    """Makes a range of its rows, counted through all axes but the last, from just their bytes."""
    gains: tuple[float, ...] = (1.0,)
    """What the stored values are multiplied by: one factor, or one for each matrix of a stack."""
    described: Arrangement | None = None
    """What `assemble` does, where that can be said as data."""
    rows_of: tuple[Tensor, range | Array] | None = None
    """The tensor that it was taken from, and the entries. An adapter names only stored tensors."""
    transpose_of: Tensor | None = None

    @staticmethod
    def of(values: Array, name: str = "constant") -> Tensor:
        """A tensor already in memory: int32 if `values` are integers, else float32."""
        dtype = DType.I32 if values.dtype.kind in "iu" else DType.F32
        stored = values.astype(dtype.storage, copy=False)
        return Tensor(name, dtype, values.shape, (), lambda: stored)

    @staticmethod
    def of_longs(values: Sequence[int], name: str) -> Tensor:
        return Tensor(name, DType.I64, (len(values),), (), lambda: np.array(values, np.int64))

    @staticmethod
    def joined(parts: Sequence[Tensor]) -> Tensor:
        """The rows of several matrices in turn. Any range of them can still be read alone."""
        first = parts[0]
        for part in parts:
            if (part.dtype, part.gains) != (first.dtype, first.gains):
                raise LoadError(f"tensor {part.name} is not stored as {first.name} is")
        if len(parts) == 1:
            return first
        starts = [0, *accumulate(part.shape[0] for part in parts)]

        def assemble(*data: NDArray[np.uint8]) -> Array:
            own = pairwise([0, *accumulate(len(part.extents) for part in parts)])
            return np.concatenate(
                [p.from_bytes(data[a:b]) for p, (a, b) in zip(parts, own, strict=True)]
            )

        def narrow(start: int, stop: int) -> Tensor:
            touched = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            bounds = ((i, max(start, starts[i]), min(stop, starts[i + 1])) for i in touched)
            return Tensor.joined(
                [parts[i].rows(a - starts[i], b - starts[i]) for i, a, b in bounds]
            )

        extents = tuple(extent for part in parts for extent in part.extents)
        shape = starts[-1], *first.shape[1:]
        return Tensor(first.name, first.dtype, shape, extents, assemble, narrow, first.gains)

    @staticmethod
    def unreadable(name: str, shape: tuple[int, ...], reason: str) -> Tensor:
        """One that a file may hold, as long as the model does not use it."""

        def refuse() -> NoReturn:
            raise LoadError(f"tensor {name} {reason}")

        return Tensor(name, DType.UNREADABLE, shape, (), refuse)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size)

    @property
    def narrowable(self) -> bool:
        """Whether some of its rows can be read without the rest."""
        return self.assemble is None or self.narrow is not None

    @property
    def is_placeholder(self) -> bool:
        return _placeholders.get() and not all(extent.path.exists() for extent in self.extents)

    @property
    def arrangement(self) -> Arrangement | None:
        """How a matrix lies in its extents. None if only `assemble` can tell."""
        if len(self.shape) != 2:
            return None
        return Arrangement() if self.assemble is None else self.described

    def read(self) -> Array:
        """The stored values. A quantised tensor's last axis is the bytes of its blocks."""
        if self.is_placeholder:
            filler = _FLOAT_FILLER if self.dtype.floating else 0
            return self.from_bytes([np.full(each.size, filler, np.uint8) for each in self.extents])
        return self.from_bytes([extent.read() for extent in self.extents])

    def from_bytes(self, parts: Sequence[NDArray[np.uint8]]) -> Array:
        """Like `read`, for a caller that has read the extents itself."""
        data = parts[0] if self.assemble is None else self.assemble(*parts)
        shape = (*self.shape[:-1], -1) if self.dtype.quantised else self.shape
        return np.ascontiguousarray(data).view(self.dtype.storage).reshape(shape)

    def floats(self) -> Floats:
        return self.floats_of(self.read())

    def floats_of(self, data: Array) -> Floats:
        """The values of what `read` returns or, if there is one gain, of any of its rows."""
        values = self.dtype.floats(data)
        if self.gains == (1,):
            return values
        return values * np.array(self.gains, np.float32).reshape(-1, *[1] * (values.ndim - 1))

    def __getitem__(self, index: int) -> Tensor:
        """One entry of the first axis, such as one expert of a stack."""
        entry = self.rows(index, index + 1)
        return replace(entry, name=f"{self.name}[{index}]", shape=self.shape[1:])

    def rows(self, start: int, stop: int) -> Tensor:
        """A range of the first axis. It narrows the read unless the tensor has been rearranged."""
        if not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"{self.name} has no rows {start} to {stop}")
        shape = (stop - start, *self.shape[1:])
        gains = self.gains[start:stop] if len(self.gains) > 1 else self.gains
        if self.narrow is not None:
            each = math.prod(self.shape[1:-1])
            rows = self.narrow(start * each, stop * each)
        elif self.assemble is not None:
            rows = self.slice(start, stop, 1)
        else:
            (whole,) = self.extents
            stride = whole.size // self.shape[0]
            part = Extent(whole.path, whole.offset + start * stride, shape[0] * stride, whole.stamp)
            rows = replace(self, extents=(part,))
        taken = self, range(start, stop)
        return replace(
            rows, name=self.name, shape=shape, gains=gains, rows_of=taken, transpose_of=None
        )

    def slice(self, start: int, stop: int, step: int) -> Tensor:
        """Like `take`, for entries at even steps. It keeps the matrix's `arrangement` known."""
        taken = self.take(np.arange(start, stop, step))
        return replace(taken, described=self.arrangement and self.arrangement.rows(start, step))

    def take(self, rows: Array) -> Tensor:
        """The listed entries of the first axis, in that order."""
        taken = self.rearrange(lambda data: data[rows], (len(rows), *self.shape[1:]))
        gains = tuple(self.gains[row] for row in rows) if len(self.gains) > 1 else self.gains
        return replace(taken, gains=gains, rows_of=(self, rows))

    def transposed(self) -> Tensor:
        if self.dtype.quantised:
            raise LoadError(f"{self.name} is stored as {self.dtype.name} and cannot be transposed")
        described = Arrangement(transposed=True) if self.assemble is None else None
        turned = self.rearrange(np.transpose, self.shape[::-1])
        return replace(turned, described=described, transpose_of=self)

    def reshaped(self, *shape: int) -> Tensor:
        if math.prod(shape) != self.size:
            raise LoadError(f"{self.name} has shape {list(self.shape)}, not {list(shape)}")
        return self._remade(shape, self.assemble)

    def rearrange(self, move: Callable[[Array], Array], shape: tuple[int, ...]) -> Tensor:
        """A tensor of the same type, made by moving what `read` returns about."""

        def assemble(*parts: NDArray[np.uint8]) -> Array:
            return move(self.from_bytes(parts))

        return self._remade(shape, assemble)

    def _remade(self, shape: tuple[int, ...], assemble: Callable[..., Array] | None) -> Tensor:
        """Nothing is known of where its rows lie."""
        return Tensor(self.name, self.dtype, shape, self.extents, assemble, gains=self.gains)
