"""From the name that a user gives to the checkpoint that it means."""

import difflib
import importlib
import pkgutil
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from shunter.checkpoints.catalogue import CATALOGUE, find_entry
from shunter.checkpoints.checkpoint import Checkpoint, Format
from shunter.checkpoints.hub import Repository
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)")


def open_checkpoint(
    source: str | Path, revision: str | None = None, check: Callable[[Path], None] | None = None
) -> Checkpoint:
    """`check` sees the folder or file before it is parsed, and refuses it by raising."""
    path = locate(source, revision)
    if check:
        check(path)
    return _require_format(path).open(path)


def open_vocabulary(source: str | Path, revision: str | None = None) -> Vocabulary:
    """Downloads no weights."""
    path = locate(source, revision, weights=False)
    return _require_format(path).vocabulary(path)


def locate(source: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """Where a path, catalogue name or hub id lies on this machine, downloading it if need be."""
    name = str(source)
    path = Path(name).expanduser()
    if name and path.exists():
        return path.absolute()
    if entry := find_entry(name):
        repository = entry.current_repository() if "/" not in name else entry.repository
        return _fetch(Repository(repository, revision or entry.revision), weights)
    if _HUB_ID.fullmatch(name):
        return _fetch(Repository(name, revision), weights)
    if "/" in name or path.suffix == ".gguf":
        raise LoadError(f"{name} does not exist")
    guesses = difflib.get_close_matches(name.lower(), CATALOGUE, n=1)
    advice = f"did you mean {guesses[0]}?" if guesses else "see `shunter list`"
    raise LoadError(f"{name!r} is not a catalogue name, a hub id or a path: {advice}")


def _fetch(repository: Repository, weights: bool) -> Path:
    # A complete copy is used as it is: starting needs no network, and answers never drift.
    folder = repository.cached()
    if folder and (layout := _find_format(folder)) and not _missing(layout, folder):
        return folder
    folder = repository.download([pattern for each in _formats() for pattern in each.documents])
    layout = _find_format(folder)
    if layout is None:
        raise LoadError(f"{repository.name} has no {_markers()}")
    if weights and (missing := _missing(layout, folder)):
        folder = repository.download(missing)
    return folder


def _missing(layout: Format, folder: Path) -> list[str]:
    return [name for name in layout.required(folder) if not (folder / name).exists()]


@cache
def _formats() -> tuple[Format, ...]:
    names = sorted(module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f"{__package__}.{name}") for name in names)
    return tuple(module.FORMAT for module in modules if hasattr(module, "FORMAT"))


def _find_format(folder: Path) -> Format | None:
    return next((each for each in _formats() if (folder / each.marker).exists()), None)


def _require_format(folder: Path) -> Format:
    layout = _find_format(folder)
    if layout is None:
        raise LoadError(f"{folder} is not a model's folder: it has no {_markers()}")
    return layout


def _markers() -> str:
    return " or ".join(sorted(each.marker for each in _formats()))
