"""The safetensors file format, and the folders of them that transformers writes.

The header is parsed here because the library does not say where a tensor's bytes lie, and
streaming needs to know.
"""

import json
import math
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from shunter.checkpoints import chat_templates, tokenizer_files
from shunter.checkpoints.checkpoint import Checkpoint, Format
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import parse_json, unreadable
from shunter.errors import LoadError
from shunter.plan import DType, Extent, Tensor

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"
_DTYPES = {dtype.name: dtype for dtype in DType if not dtype.quantised}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER_BYTES:
                raise LoadError(f"{path} is not a safetensors file{_pointer_hint(path)}")
            if 8 + length > file_size:
                raise LoadError(f"{path} is truncated: it ends inside its header")
            header = Config(parse_json(file.read(length), f"the header of {path}"), str(path))
    except OSError as error:
        raise unreadable(path, error) from None

    tensors = {}
    for name in header.values:
        if name == "__metadata__":
            continue
        entry = header.section(name)
        dtype = entry.choice("dtype", _DTYPES)
        shape = tuple(entry.list_of(int, "shape"))
        offsets = entry.list_of(int, "data_offsets")
        if len(shape) > 8 or len(offsets) != 2 or min(*shape, *offsets) < 0:
            raise LoadError(f"{path}: tensor {name} has an impossible shape or place")
        extent = Extent(path, 8 + length + offsets[0], offsets[1] - offsets[0])
        if extent.size != dtype.nbytes(math.prod(shape)):
            raise LoadError(f"{path}: the bytes of tensor {name} do not fit its shape")
        if extent.offset + extent.size > file_size:
            raise LoadError(f"{path} is truncated: it ends before tensor {name} does")
        tensors[name] = Tensor(name, dtype, shape, (extent,))
    return tensors


def _pointer_hint(path: Path) -> str:
    pointer = path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes()
    return ": it is a Git LFS pointer, so run `git lfs pull`" if pointer else ""


def write_safetensors(path: Path, tensors: Sequence[Tensor]) -> None:
    """Holds one tensor in memory at a time, so the file may be larger than memory."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        entries[tensor.name] = {
            "dtype": tensor.dtype.name,
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            tensor.read().tofile(file)


def _shard_names(folder: Path, published: Collection[str] = ()) -> list[str]:
    if not (folder / _INDEX).exists():
        return [_SINGLE]
    shard_of = Config.read(folder / _INDEX).section("weight_map")
    names = sorted({shard_of.text(tensor) for tensor in shard_of.values})
    for name in names:
        if Path(name).name != name or not name.isprintable():
            raise LoadError(f"{_INDEX} names {name!r}, which is not a file in its folder")
    # Saving a model as one file can leave older shards behind. transformers reads the one file.
    superseded = _SINGLE not in names and (_SINGLE in published or (folder / _SINGLE).exists())
    return [_SINGLE] if superseded else names


def _open(folder: Path) -> Checkpoint:
    config = Config.read(folder / "config.json")
    # Other quantisers keep their scales in tensors that would only be reported as unknown.
    config.section("quantization_config").only("quant_method", "mxfp4")
    config.only("transformers_weights", _SINGLE, _INDEX)
    tensors: dict[str, Tensor] = {}
    for name in _shard_names(folder):
        shard = read_safetensors(folder / name)
        if repeated := shard.keys() & tensors.keys():
            raise LoadError(f"tensor {min(repeated)} is stored twice, once in {name}")
        tensors |= shard
    redundant = chat_templates.redundant_files(folder)
    return Checkpoint(
        folder,
        config,
        tensors,
        files=[path for path in FORMAT.files(folder) if path.exists() and path not in redundant],
        vocabulary=partial(tokenizer_files.read_vocabulary, folder),
        generation=Config.read(folder / "generation_config.json", optional=True),
    )


FORMAT = Format(
    marker="config.json",
    documents=(
        "config.json",
        "generation_config.json",
        _INDEX,
        *tokenizer_files.NAMES,
        "*processor_config.json",
        "calibration.json",
        "*_head.safetensors",
    ),
    required=lambda folder, published: ["tokenizer.json", *_shard_names(folder, published)],
    open=_open,
    vocabulary=tokenizer_files.read_vocabulary,
)
