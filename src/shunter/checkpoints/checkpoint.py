"""What every file format is read into."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shunter.checkpoints.config import Config
from shunter.checkpoints.digests import file_digests
from shunter.checkpoints.dummy_weights import DummyWeights
from shunter.checkpoints.gguf_file import Gguf
from shunter.checkpoints.pipeline import Pipeline
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.choices import Pooling, TaskChoice
from shunter.plan import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Checkpoint:
    """Opening one reads headers and no weights."""

    path: Path
    """The folder, or the GGUF file."""
    config: Config
    """Its `model_type` names the family. A GGUF file's is empty until its family restores it."""
    tensors: Mapping[str, Tensor]
    files: Sequence[Path]
    """Every file that the model's answers depend on, in an order that their place cannot change."""
    vocabulary: Callable[[], Vocabulary]
    """Builds the tokenizer, which can take a second. Keep the result."""
    generation: Config = field(default_factory=Config)
    """The publisher's sampling defaults, under the names of `generation_config.json`."""
    dummy_weights: DummyWeights | None = None
    gguf: Gguf | None = None
    mmproj: Gguf | None = None
    """Its files are among `files`, and can lie in another folder."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    """Empty, unless the folder is one of sentence-transformers'."""
    max_model_len: int | None = None
    """This and the fields below are as they were asked for. It chooses LongRoPE's factors."""
    task: TaskChoice = TaskChoice.AUTO
    pooling: Pooling | None = None

    def digest(self) -> str:
        """Identifies every byte of the files, wherever they are kept."""
        # A name gives a folder's file its meaning. A GGUF file means the same under any name.
        names = [self.name_of(file) for file in self.files] if self.path.is_dir() else []
        seed = self.dummy_weights.seed if self.dummy_weights else None
        contents = [self.config.values, seed, names, file_digests(self.files)]
        return hashlib.sha256(json.dumps(contents, default=str).encode()).hexdigest()

    def name_of(self, file: Path) -> str:
        """The path of one of `files` within the model's folder."""
        return file.relative_to(self.path).as_posix() if self.path.is_dir() else file.name


@dataclass(frozen=True, slots=True)
class Format:
    """A way to lay a checkpoint out in a folder."""

    marker: str
    """The file that tells this format from the others."""
    documents: Sequence[str]
    """Patterns for the small files to fetch where they exist, `marker` among them."""
    required: Callable[[Path, Collection[str]], Sequence[str]]
    """The names of the files that it needs, weights included.

    It is given a folder with the documents, and the names of any other files that can be fetched.
    """
    open: Callable[[Path], Checkpoint]
    vocabulary: Callable[[Path], Vocabulary]

    def files(self, folder: Path) -> list[Path]:
        present = {path for pattern in self.documents for path in folder.glob(pattern)}
        return sorted(present | {folder / name for name in self.required(folder, ())})
