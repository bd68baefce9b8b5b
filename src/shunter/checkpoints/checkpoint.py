"""What every file format is read into."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from shunter.checkpoints.config import Config
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.plan import Extent, Tensor

_WHOLE_FILE_BYTES = 16 << 20
_SAMPLE_BYTES = 4096


class Inventor(Protocol):
    """Makes up the tensors of a checkpoint that has no files."""

    seed: int

    def weight(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def table(self, name: str, shape: tuple[int, ...], below: int) -> Tensor: ...


@dataclass(frozen=True, slots=True, eq=False)
class Checkpoint:
    """Opening one reads headers and no weights."""

    path: Path
    """The folder, or the GGUF file."""
    config: Config
    """Its `model_type` names the family."""
    tensors: Mapping[str, Tensor]
    files: Sequence[Path]
    """Every file that the model's answers depend on, in an order that their place cannot change."""
    vocabulary: Callable[[], Vocabulary]
    """Builds the tokenizer, which can take a second. Keep the result."""
    generation: Config = field(default_factory=Config)
    """The publisher's sampling defaults, under the names of `generation_config.json`."""
    inventor: Inventor | None = None
    projector_files: Sequence[Path] = ()
    """Those of `files` that came from `--mmproj`. They can lie in another folder."""

    def digest(self) -> str:
        """Identifies the contents, wherever they are kept.

        A large weight file contributes its header and a sample of every tensor: enough to tell
        training runs apart in milliseconds. Only pins detect a single changed byte.
        """
        # The config is not always a file: a GGUF file keeps part of it in a tensor.
        seed = self.inventor.seed if self.inventor else None
        digest = hashlib.sha256(json.dumps([self.config.values, seed], default=str).encode())
        extents: dict[Path, set[Extent]] = {path: set() for path in self.files}
        for tensor in self.tensors.values():
            for extent in tensor.extents:
                extents[extent.path].add(extent)
        for path in self.files:
            for sample in _samples(path, extents[path]):
                digest.update(sample.read().data)
        return digest.hexdigest()


def _samples(path: Path, tensors: set[Extent]) -> Iterator[Extent]:
    size = path.stat().st_size
    if size <= _WHOLE_FILE_BYTES or not tensors:
        yield Extent(path, 0, size)
        return
    ordered = sorted(tensors, key=lambda extent: (extent.offset, extent.size))
    yield Extent(path, 0, ordered[0].offset)
    for extent in ordered:
        # The middle, since the first rows of an embedding are often tokens that never train.
        length = min(extent.size, _SAMPLE_BYTES)
        yield Extent(path, extent.offset + (extent.size - length) // 2, length)


@dataclass(frozen=True, slots=True)
class Format:
    """A way to lay a checkpoint out in a folder."""

    marker: str
    """The file that tells this format from the others."""
    documents: Sequence[str]
    """Patterns for the small files to fetch where they exist, `marker` among them."""
    required: Callable[[Path], Sequence[str]]
    """Given a folder with the documents, the names of the files it needs, weights included."""
    open: Callable[[Path], Checkpoint]
    vocabulary: Callable[[Path], Vocabulary]

    def files(self, folder: Path) -> list[Path]:
        present = {path for pattern in self.documents for path in folder.glob(pattern)}
        return sorted(present | {folder / name for name in self.required(folder)})
