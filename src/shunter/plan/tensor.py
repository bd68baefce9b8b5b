"""Weights as a plan sees them: a name, a type, a shape and a way to get the bytes later."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shunter.errors import LoadError
from shunter.plan.extent import Extent

Array = NDArray[Any]
Floats = NDArray[np.float32]


class DType(Enum):
    """How values are stored: in a NumPy type, or in the blocks of the GGUF type of that name."""

    F32 = "float32"
    F16 = "float16"
    BF16 = "uint16"
    U8 = "uint8"
    I32 = "int32"
    I64 = "int64"
    Q8_0 = "Q8_0"
    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q2_K = "Q2_K"
    Q3_K = "Q3_K"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    IQ4_NL = "IQ4_NL"
    IQ4_XS = "IQ4_XS"
    MXFP4 = "MXFP4"

    @cached_property
    def storage(self) -> str:
        """The NumPy type that carries the bytes."""
        return "uint8" if self.quantised else self.value

    @cached_property
    def block_values(self) -> int:
        return _gguf_block(self)[0] if self.quantised else 1

    @cached_property
    def block_bytes(self) -> int:
        return _gguf_block(self)[1] if self.quantised else np.dtype(self.storage).itemsize

    @cached_property
    def quantised(self) -> bool:
        return self.value == self.name

    @property
    def floating(self) -> bool:
        return self in (DType.F32, DType.F16, DType.BF16)

    def nbytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


def _gguf_block(dtype: DType) -> tuple[int, int]:
    import gguf  # It is slow to import, and the router and unquantised models do without it.

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype.name]]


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

    @staticmethod
    def of(values: Array, name: str = "constant") -> Tensor:
        """A tensor already in memory: int32 if `values` are integers, else float32."""
        dtype = DType.I32 if values.dtype.kind in "iu" else DType.F32
        stored = values.astype(dtype.storage, copy=False)
        return Tensor(name, dtype, values.shape, (), lambda: stored)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size)

    def read(self) -> Array:
        """The stored values. A quantised tensor's last axis is the bytes of its blocks."""
        return self.from_bytes([extent.read() for extent in self.extents])

    def from_bytes(self, parts: Sequence[NDArray[np.uint8]]) -> Array:
        """Like `read`, for a caller that has read the extents itself."""
        data = parts[0] if self.assemble is None else self.assemble(*parts)
        shape = (*self.shape[:-1], -1) if self.dtype.quantised else self.shape
        return np.ascontiguousarray(data).view(self.dtype.storage).reshape(shape)

    def floats(self) -> Floats:
        data = self.read()
        if self.dtype is DType.BF16:
            return np.asarray(data.astype(np.uint32) << 16).view(np.float32)
        if self.dtype.quantised:
            import gguf

            data = gguf.dequantize(data, gguf.GGMLQuantizationType[self.dtype.name])
        return data.astype(np.float32, copy=False)

    def __getitem__(self, index: int) -> Tensor:
        """One entry of the first axis, such as one expert of a stack."""
        entry = self.rows(index, index + 1)
        return replace(entry, name=f"{self.name}[{index}]", shape=self.shape[1:])

    def rows(self, start: int, stop: int) -> Tensor:
        """A range of the first axis. It narrows the read unless the tensor has been rearranged."""
        if not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"{self.name} has no rows {start} to {stop}")
        shape = (stop - start, *self.shape[1:])
        if self.assemble is not None:
            return self.rearrange(lambda data: data[start:stop], shape)
        (whole,) = self.extents
        stride = whole.size // self.shape[0]
        part = Extent(whole.path, whole.offset + start * stride, shape[0] * stride, whole.stamp)
        return replace(self, shape=shape, extents=(part,))

    def take(self, rows: Array) -> Tensor:
        """The listed entries of the first axis, in that order."""
        return self.rearrange(lambda data: data[rows], (len(rows), *self.shape[1:]))

    def transposed(self) -> Tensor:
        if self.dtype.quantised:
            raise LoadError(f"{self.name} is stored as {self.dtype.name} and cannot be transposed")
        return self.rearrange(np.transpose, self.shape[::-1])

    def reshaped(self, *shape: int) -> Tensor:
        if math.prod(shape) != self.size:
            raise LoadError(f"{self.name} has shape {list(self.shape)}, not {list(shape)}")
        return replace(self, shape=shape)

    def rearrange(self, move: Callable[[Array], Array], shape: tuple[int, ...]) -> Tensor:
        """A tensor of the same type, made by moving what `read` returns about."""
        return replace(self, shape=shape, assemble=lambda *parts: move(self.from_bytes(parts)))
