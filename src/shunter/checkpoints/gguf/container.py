"""The GGUF container: metadata and tensors under the file's own names.

The `gguf` package makes a NumPy array of every string, which takes many seconds on a large
vocabulary, and it believes the counts that it reads. So the header is parsed here.
"""

import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import unreadable
from shunter.errors import LoadError
from shunter.plan import DType, Extent, Tensor

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 20
"""Of metadata, and of tensors."""
MAX_ARRAY_ITEMS = 1 << 24
"""In all of a file's arrays together. A vocabulary of 250,000 tokens has about a million."""

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?..Qqd") if code != "."
}
_U32, _U64 = _NUMBERS[4], _NUMBERS[10]
_DTYPES = {
    0: DType.F32,
    1: DType.F16,
    2: DType.Q4_0,
    3: DType.Q4_1,
    6: DType.Q5_0,
    7: DType.Q5_1,
    8: DType.Q8_0,
    10: DType.Q2_K,
    11: DType.Q3_K,
    12: DType.Q4_K,
    13: DType.Q5_K,
    14: DType.Q6_K,
    20: DType.IQ4_NL,
    23: DType.IQ4_XS,
    30: DType.BF16,
    39: DType.MXFP4,
}


@dataclass(frozen=True, slots=True)
class Gguf:
    metadata: Config
    """Flat: the dots are part of each key."""
    tensors: Mapping[str, Tensor]
    """Shapes are outermost first, as in NumPy."""
    files: tuple[Path, ...]


def read_gguf(path: Path) -> Gguf:
    """A whole file, or all the shards of which `path` is any one."""
    files = shard_paths(path)
    shards = [_read_file(file) for file in files]
    metadata = shards[0].metadata
    expected = metadata.count("split.count", 1, least=0) or 1
    if expected != len(files):
        raise LoadError(f"{path} is one of {expected} shards, but is not named as one")
    tensors: dict[str, Tensor] = {}
    for index, shard in enumerate(shards):
        if shard.metadata.count("split.no", 0, least=0) != index:
            raise LoadError(f"{files[index]} is not shard {index + 1} of this model")
        if repeated := shard.tensors.keys() & tensors.keys():
            raise LoadError(f"{files[index]} repeats tensor {min(repeated)}")
        tensors |= shard.tensors
    return Gguf(metadata, tensors, files)


def shard_paths(path: Path) -> tuple[Path, ...]:
    match = _SHARD.fullmatch(path.name)
    if not match or not int(match[3]):
        return (path,)
    stem, _, total = match.groups()
    names = (f"{stem}-{number:05}-of-{total}.gguf" for number in range(1, int(total) + 1))
    return tuple(map(path.with_name, names))


def _read_file(path: Path) -> Gguf:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise LoadError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).parse()
    except OSError as error:
        raise unreadable(path, error) from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = 4
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS

    def parse(self) -> Gguf:
        version = self._number(_U32)
        if version not in (2, 3):
            raise LoadError(
                f"{self._path} has GGUF version {version}; "
                "Shunter reads little-endian files of versions 2 and 3"
            )
        tensor_count = self._count("tensors", MAX_ENTRIES)
        keys = range(self._count("metadata entries", MAX_ENTRIES))
        values = {self._string(): self._value(self._number(_U32)) for _ in keys}
        metadata = Config(values, self._path.name)
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        start = self._position + -self._position % metadata.count("general.alignment", 32)

        tensors = {}
        for name, dtype, shape, offset in entries:
            extent = Extent(self._path, start + offset, dtype.nbytes(math.prod(shape)))
            if extent.offset + extent.size > len(self._data):
                raise LoadError(f"{self._path} is truncated: it ends before tensor {name} does")
            if name in tensors:
                raise self._corrupt(f"it repeats tensor {name}")
            tensors[name] = Tensor(name, dtype, shape, (extent,))
        return Gguf(metadata, tensors, (self._path,))

    def _tensor_entry(self) -> tuple[str, DType, tuple[int, ...], int]:
        name, rank = self._string(), self._number(_U32)
        if len(name) > 256 or not name.isprintable():
            raise self._corrupt(f"the tensor name before byte {self._position} is not a name")
        if not 1 <= rank <= 4:
            raise self._corrupt(f"tensor {name} claims {rank} dimensions")
        shape = tuple(self._number(_U64) for _ in range(rank))[::-1]
        kind = self._number(_U32)
        if kind not in _DTYPES:
            raise LoadError(
                f"{self._path}: tensor {name} has type {_type_name(kind)}; Shunter supports only "
                + ", ".join(dtype.name for dtype in _DTYPES.values())
            )
        dtype = _DTYPES[kind]
        if 0 in shape or shape[-1] % dtype.block_values:
            raise self._corrupt(f"{dtype.name} tensor {name} cannot have shape {list(shape)}")
        return name, dtype, shape, self._number(_U64)

    def _value(self, kind: int) -> object:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._layout(kind))
        kind, count = self._number(_U32), self._count("array items", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        layout = self._layout(kind)
        return np.frombuffer(self._bytes(count * layout.size), layout.format).tolist()

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            raise self._corrupt(f"a value before byte {self._position} has unknown type {kind}")
        return _NUMBERS[kind]

    def _count(self, what: str, most: int) -> int:
        count: int = self._number(_U64)
        if count > most:
            raise self._corrupt(f"its header claims {count:,} {what}")
        return count

    def _string(self) -> str:
        length = int.from_bytes(self._bytes(8), "little")
        return self._bytes(length).decode(errors="replace")

    def _number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self._bytes(layout.size))[0]

    def _bytes(self, count: int) -> bytes:
        start = self._position
        self._position = stop = start + count
        if stop > self._end:
            raise LoadError(
                f"{self._path} is truncated or corrupt: its header runs past byte {self._end:,}"
            )
        return self._data[start:stop]

    def _corrupt(self, problem: str) -> LoadError:
        return LoadError(f"{self._path} is corrupt: {problem}")


def _type_name(kind: int) -> str:
    import gguf

    return {each.value: each.name for each in gguf.GGMLQuantizationType}.get(kind, f"number {kind}")
