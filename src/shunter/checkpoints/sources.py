"""Downloads what a name means, and opens it."""

from pathlib import Path

from shunter.checkpoints import folders, gguf, gguf_vocabulary
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.gguf_file import read_gguf
from shunter.checkpoints.hub import WEIGHTS
from shunter.checkpoints.locations import Location, find_model
from shunter.checkpoints.vocabulary import Vocabulary


def open_checkpoint(name: str | Path, revision: str | None = None) -> Checkpoint:
    return open_path(locate(name, revision))


def open_path(path: Path) -> Checkpoint:
    if not path.is_dir():
        return gguf.open_gguf(read_gguf(path))
    names = folders.names_in(path)
    folders.refuse_adapter(path, names)
    folders.refuse_pickles(path, names)
    return folders.require_format(path, names).open(path)


def open_vocabulary(name: str | Path, revision: str | None = None) -> Vocabulary:
    """Downloads no weights."""
    location = find_model(str(name), revision, weights=False)
    if location.is_gguf:
        return gguf_vocabulary.read_vocabulary(location.read_gguf().metadata)
    format_ = folders.require_format(location.path, location.contents)
    return format_.vocabulary(download(location, weights=False))


def locate(name: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder or GGUF file that a name means, downloaded if need be."""
    return download(find_model(str(name), revision, weights=weights), weights=weights)


def download(location: Location, *, weights: bool = True) -> Path:
    """Without `weights`, a GGUF file stays where it is."""
    if not location.is_gguf:
        if weights:
            folders.refuse_adapter(location.path, location.contents)
            folders.refuse_pickles(location.path, location.contents)
        location.download(location.documents())
    missing = location.missing()
    if not weights:
        published = {location.root / name for name in location.names}
        small = (path for path in missing if path.suffix.lower() not in WEIGHTS)
        missing = [path for path in small if path in published]
    location.download(missing)
    return location.path
