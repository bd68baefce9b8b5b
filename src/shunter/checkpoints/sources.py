"""From the name that a user gives to the checkpoint that it means."""

import difflib
import glob
import logging
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from shunter.checkpoints import gguf, gguf_vocabulary, jld2, safetensors
from shunter.checkpoints.catalogue import CATALOGUE, find_entry
from shunter.checkpoints.checkpoint import Checkpoint, Format
from shunter.checkpoints.gguf_file import read_gguf, shard_paths
from shunter.checkpoints.hub import Repository
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

log = logging.getLogger(__name__)

_FORMATS = (jld2.FORMAT, safetensors.FORMAT)
_ADAPTER = "adapter_config.json"
_DOCUMENTS = (_ADAPTER, *(pattern for each in _FORMATS for pattern in each.documents))
_LISTING_SECONDS = 3
"""How long a copy that may well be complete waits for a hub that does not answer."""
_MARKERS = " or ".join(sorted(each.marker for each in _FORMATS))
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+(?<!\.gguf))(?::([\w.-]+))?")


def open_checkpoint(source: str | Path, revision: str | None = None) -> Checkpoint:
    path = locate(source, revision)
    if not path.is_dir():
        return gguf.open_gguf(path)
    _refuse_adapter(path)
    return _require_format(path).open(path)


def open_vocabulary(source: str | Path, revision: str | None = None) -> Vocabulary:
    """Downloads no weights."""
    path = locate(source, revision, weights=False)
    if path.is_dir():
        return _require_format(path).vocabulary(path)
    return gguf_vocabulary.read_vocabulary(read_gguf(path).metadata)


def locate(source: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder or GGUF file that a name means, downloaded if need be.

    The name is a path, one of the catalogue's, a hub id, or `owner/repository:QUANT` for GGUF.
    """
    name = str(source)
    path = user_path(name)
    if name and os.path.exists(path):  # noqa: PTH110 (pathlib's raises if the name is too long)
        return _resolve_folder(path.absolute()) if path.is_dir() else path.absolute()
    if entry := find_entry(name):
        repository = entry.current_repository() if "/" not in name else entry.repository
        return _fetch(Repository(repository, revision or entry.revision), weights)
    if hub_id := _HUB_ID.fullmatch(name):
        remote, label = Repository(hub_id[1], revision), hub_id[2]
        return _fetch_gguf(remote, label, weights) if label else _fetch(remote, weights)
    if "/" in name or path.suffix == ".gguf":
        raise LoadError(f"{name} does not exist")
    guesses = difflib.get_close_matches(name.lower(), CATALOGUE, n=1)
    advice = f"did you mean {guesses[0]}?" if guesses else "see `shunter list`"
    raise LoadError(f"{name!r} is not a catalogue name, a hub id or a path: {advice}")


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown ~user)


def _resolve_folder(folder: Path) -> Path:
    """A folder whose only model is a GGUF file stands for that file."""
    if _find_format(folder):
        return folder
    models = gguf.find_models(path.name for path in folder.glob("*.gguf"))
    if len(models) > 1:
        raise LoadError(f"{folder} holds several models; name one: {', '.join(models)}")
    return folder / models[0] if models else folder


def _fetch(repository: Repository, weights: bool) -> Path:
    # A cached copy is completed and never updated: starting needs no network, and answers
    # never drift.
    folder = repository.cached()
    if not (folder and _find_format(folder)):
        folder = repository.download(_DOCUMENTS)
    repository = repository.at(folder)
    published = _published_names(repository)
    repository.complete(folder, [name for name in published if _is_document(name)])
    if weights:
        _refuse_adapter(folder)
    format_ = _find_format(folder)
    if format_ is None:
        raise LoadError(
            f"{repository.name} has no {_MARKERS}; "
            f"for a GGUF file, add its quantisation, as in {repository.name}:Q4_K_M"
        )
    if weights:
        repository.complete(folder, format_.required(folder, published))
    return folder


def _published_names(repository: Repository) -> list[str]:
    """Only this list can tell a file that the model lacks from one that was never downloaded."""
    if (names := repository.cached_file_names()) is not None:
        return names
    try:
        names = repository.file_names(timeout=_LISTING_SECONDS)
    except LoadError:
        log.warning(
            "The cached files of %s are used as they are: the hub cannot be asked for others",
            repository.name,
        )
        return []
    repository.download(_DOCUMENTS)  # This leaves the list in the cache.
    return names


def _is_document(name: str) -> bool:
    """Unlike in `fnmatch`, a star stays within one folder."""
    return any(
        fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        for pattern in _DOCUMENTS
    )


def _fetch_gguf(repository: Repository, label: str, weights: bool) -> Path:
    if folder := repository.cached():
        # A cached file must not stand in for another that fits the label better.
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        models = gguf.find_models(repository.cached_file_names() or names, label)
        if models and all(path.exists() for path in shard_paths(folder / models[0])):
            return folder / models[0]
    if not weights:
        raise LoadError(
            f"the tokenizer of {repository.name}:{label} is inside its weights, which have not "
            "been downloaded: name the model that it was converted from"
        )
    available = repository.file_names()
    models = gguf.find_models(available, label)
    if not models:
        others = ", ".join(gguf.find_models(available)) or "none"
        raise LoadError(f"{repository.name} has no GGUF file labelled {label}; it has {others}")
    shards = shard_paths(Path(models[0]))
    return repository.download([glob.escape(shard.as_posix()) for shard in shards]) / models[0]


def _refuse_adapter(folder: Path) -> None:
    """transformers applies one that lies beside the weights. Alone, they are another model."""
    if (folder / _ADAPTER).exists():
        raise LoadError(
            f"{folder / _ADAPTER} describes an adapter, which Shunter cannot apply: merge it with "
            "PEFT's merge_and_unload() and serve the saved model. If the weights have it merged "
            "already, or you want them without it, serve a copy of the folder without that file"
        )


def _find_format(folder: Path) -> Format | None:
    return next((each for each in _FORMATS if (folder / each.marker).exists()), None)


def _require_format(folder: Path) -> Format:
    format_ = _find_format(folder)
    if format_ is None:
        raise LoadError(f"{folder} is not a model's folder: it has no {_MARKERS}")
    return format_
