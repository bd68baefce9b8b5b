"""Finds the arrays of a JLD2 file, which is HDF5 behind a header of Julia's.

A named tuple is one record of a compound type, not a group. An array is a reference to a dataset
without a name, and so is any tuple of over 1,024 bytes. Shapes are Julia's reversed, as in HDF5.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from shunter.checkpoints.documents import reading
from shunter.errors import LoadError
from shunter.plan import DType, Extent, Tensor

MAX_DEPTH = 32
MAX_NODES = 20_000
"""References can share subtrees, so a small file can describe a vast tree. MonarchSLM has 315."""

_SIGNATURE = b"HDF5-based Julia Data Format"
_ROOT = "parameters"
_DTYPES = {np.dtype("<f4"): DType.F32, np.dtype("<f2"): DType.F16}
_HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError)


def read_parameters(path: Path) -> dict[str, Tensor]:
    """The arrays under `parameters`, named by their paths. Large ones stay on disk."""
    with reading(path), path.open("rb") as raw:
        if raw.read(len(_SIGNATURE)) != _SIGNATURE:
            raise LoadError(f"{path} is not a JLD2 file")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if not isinstance(file.get(_ROOT, getlink=True), h5py.HardLink):
                raise LoadError(f"{path} holds no {_ROOT}")
            arrays = _Walk(path, file).dataset(file[_ROOT], _ROOT, frozenset())
            return {tensor.name: tensor for tensor in arrays}
    except _HDF5_ERRORS as error:
        raise LoadError(f"{path} is damaged: {_reason(error)}") from None


class _Walk:
    def __init__(self, path: Path, file: h5py.File) -> None:
        self._path = path
        self._file = file
        self._size = path.stat().st_size
        self._nodes = 0

    def dataset(self, node: Any, name: str, ancestors: frozenset[object]) -> Iterator[Tensor]:
        if not isinstance(node, h5py.Dataset):
            raise self._error(name, "is neither an array nor a named tuple")
        if node.id in ancestors:
            raise self._error(
                name, "refers to a tuple that contains it: the references form a cycle"
            )
        if node.chunks:
            raise self._compressed(name)
        if node.external or node.is_virtual:
            raise self._error(name, "is stored outside the file")
        if node.nbytes > self._size:
            raise self._error(name, "is larger than the file")
        if node.shape:
            yield self._array(node, name)
        else:
            yield from self._value(node[()], name, ancestors | {node.id})

    def _value(self, value: Any, name: str, ancestors: frozenset[object]) -> Iterator[Tensor]:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise self._error(_ROOT, f"has more than {MAX_NODES:,} entries")
        if max(name.count("."), len(ancestors)) > MAX_DEPTH:
            raise self._error(_ROOT, f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, h5py.Reference):
            yield from self.dataset(self._follow(value, name), name, ancestors)
        elif isinstance(value, np.void) and value.dtype.names:
            for field in value.dtype.names:
                yield from self._value(value[field], f"{name}.{field}", ancestors)
        else:
            raise self._error(name, "is neither an array nor a named tuple")

    def _follow(self, reference: h5py.Reference, name: str) -> Any:
        try:
            return self._file[reference]
        except _HDF5_ERRORS as error:
            # JLD2 writes the chunks of a compressed array in a way that HDF5 rejects.
            if "chunk dimension" in str(error):
                raise self._compressed(name) from None
            problem = f"refers outside the file, or to damaged data: {_reason(error)}"
            raise self._error(name, problem) from None

    def _array(self, node: h5py.Dataset, name: str) -> Tensor:
        if node.dtype not in _DTYPES:
            raise self._error(name, f"holds {node.dtype.name}, not float32 or float16")
        described = name.removeprefix(f"{_ROOT}."), _DTYPES[node.dtype], node.shape
        offset = node.id.get_offset()
        if offset is None:  # A small array lies inside its own header.
            values = node[()]
            return Tensor(*described, (), lambda: values)
        if offset + node.nbytes > self._size:
            raise self._error(name, "is stored outside the file")
        return Tensor(*described, (Extent(self._path, offset, node.nbytes),))

    def _compressed(self, name: str) -> LoadError:
        return self._error(name, "is compressed, which is not supported: save with compress=false")

    def _error(self, name: str, problem: str) -> LoadError:
        return LoadError(f"{self._path}: {name} {problem}")


def _reason(error: Exception) -> str:
    return str(error).strip("'\"").partition("\n")[0]
