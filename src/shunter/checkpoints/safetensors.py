"""The safetensors file format, and the folders of them that transformers writes."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shunter.checkpoints import chat_templates, fp8, mxfp4, pipeline, tokenizer_files
from shunter.checkpoints.checkpoint import Checkpoint, Format
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import reading
from shunter.checkpoints.gguf_file import Bytes
from shunter.errors import LoadError
from shunter.plan import DType, Extent, Tensor
from shunter.plan.extent import Stamp

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"
_MAX_HEADER_BYTES = 100_000_000
"""The library's own limit."""
_ADVICE = "Serve the model that this was quantised from, or a GGUF file of it"
_DTYPES = {
    dtype.name: dtype for dtype in DType if not dtype.quantised and dtype is not DType.UNREADABLE
}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks that the tensors fill the file end to end, which gives each its place."""
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is a Git LFS pointer, so run `git lfs pull`")
    try:
        with reading(path), safe_open(path, "numpy") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
    except SafetensorError as error:
        raise LoadError(f"{path} is truncated or corrupt: {str(error)!r}") from None
    described = ((name, each.get_dtype(), each.get_shape()) for name, each in entries.items())
    return _place_tensors(path, described, 8 + int.from_bytes(start[:8], "little"))


def parse_safetensors(path: Path, data: Bytes) -> dict[str, Tensor]:
    """One shard that is not at `path` yet. Only its header is sliced from `data`."""
    size = int.from_bytes(data[:8], "little")
    try:
        document = json.loads(data[8 : 8 + size]) if size <= _MAX_HEADER_BYTES else None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise LoadError(f"{path} is not a safetensors file")
    header = Config(document, path.name)
    entries = {name: header.section(name) for name in document if name != "__metadata__"}
    described = (
        (name, each.text("dtype"), each.list_of(int, "shape")) for name, each in entries.items()
    )
    return _place_tensors(path, described, 8 + size, Stamp(len(data), 0, 0))


def _place_tensors(
    path: Path,
    entries: Iterable[tuple[str, str, Sequence[int]]],
    offset: int,
    stamp: Stamp | None = None,
) -> dict[str, Tensor]:
    """Each entry is a name, a type and a shape. With a `stamp`, the file need not be there yet."""
    tensors = {}
    for name, kind, dimensions in entries:
        if len(shape := tuple(dimensions)) > 8:
            raise LoadError(f"{path}: tensor {name} has an impossible shape")
        # A type's name has its number of bits, as in F8_E5M2. BOOL takes a byte.
        bits = re.search(r"\d{1,2}", kind)
        extent = Extent(path, offset, math.prod(shape) * (int(bits[0]) if bits else 8) // 8, stamp)
        offset += extent.size
        if kind in _DTYPES:
            tensors[name] = Tensor(name, _DTYPES[kind], shape, (extent,))
        else:
            tensors[name] = Tensor.unreadable(name, shape, f"has the unsupported type {kind!r}")
    return tensors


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


def open_folder(
    folder: Path,
    published: Collection[str] = (),
    read_shard: Callable[[Path], dict[str, Tensor]] = read_safetensors,
) -> Checkpoint:
    """The other arguments are for a folder whose weights are still on the hub."""
    config = Config.read(folder / "config.json")
    # Other quantisers keep their scales in tensors that would only be reported as unknown.
    quantization = config.section("quantization_config")
    try:
        quantization.only("quant_method", "mxfp4", *fp8.METHODS)
        tile = fp8.tile_shape(quantization)
    except LoadError as error:
        raise LoadError(f"{error}. {_ADVICE}") from None
    config.only("transformers_weights", _SINGLE, _INDEX)
    tensors: dict[str, Tensor] = {}
    for name in _shard_names(folder, published):
        shard = read_shard(folder / name)
        if repeated := shard.keys() & tensors.keys():
            raise LoadError(f"tensor {min(repeated)} is stored twice, once in {name}")
        if "quantization" in config and any(tensor.endswith(".scales") for tensor in shard):
            raise LoadError(f"{folder} is quantised for MLX. {_ADVICE}")
        tensors |= shard
    redundant = chat_templates.redundant_files(folder)
    return Checkpoint(
        folder,
        config,
        fp8.with_scales(mxfp4.with_scales(tensors), tile) if quantization.values else tensors,
        files=[path for path in FORMAT.files(folder) if path.exists() and path not in redundant],
        vocabulary=partial(tokenizer_files.read_vocabulary, folder),
        generation=Config.read(folder / "generation_config.json", optional=True),
        pipeline=pipeline.read_pipeline(folder, published, read_shard),
    )


FORMAT = Format(
    marker="config.json",
    documents=(
        "config.json",
        "generation_config.json",
        _INDEX,
        *tokenizer_files.NAMES,
        "*processor_config.json",
        pipeline.MODULES,
        "calibration.json",
        "*_head.safetensors",
    ),
    required=lambda folder, published: [
        *tokenizer_files.required(folder, published),
        *pipeline.required(folder, published),
        *_shard_names(folder, published),
    ],
    open=open_folder,
    vocabulary=tokenizer_files.read_vocabulary,
)
