"""From the name that a user gives to the files that it means. No weights are downloaded here."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from shunter.checkpoints import folders, gguf_names
from shunter.checkpoints.catalogue import CATALOGUE, find_entry
from shunter.checkpoints.gguf_file import Gguf, parse_gguf, read_gguf, shard_paths
from shunter.checkpoints.hub import HubError, Repository, Snapshot
from shunter.checkpoints.hub_names import HubName, parse_hub_name
from shunter.checkpoints.ollama_names import ollama_advice
from shunter.checkpoints.remote_file import RemoteFile
from shunter.errors import LoadError

log = logging.getLogger(__name__)

_STANDS_FOR_ITS_FOLDER = re.compile(r".*\.(json|toml|md)|model(\W.*\d-of-\d+)?\.safetensors")
_MOST_SHOWN = 40


@dataclass(frozen=True, slots=True)
class Location:
    """A model's folder or a GGUF file, which may be still on the hub."""

    root: Path
    """The folder that was searched: a commit's in the cache, or a local one."""
    name: str
    """Within `root`. Of shards, the first."""
    names: Sequence[str] = ()
    """The files within `root`. Empty for a local file, which means itself alone."""
    snapshot: Snapshot | None = None

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def is_gguf(self) -> bool:
        return gguf_names.is_gguf(self.name) if self.snapshot else not self.path.is_dir()

    @property
    def contents(self) -> list[str]:
        """Of a folder."""
        return _within(self.names, self.name)

    def documents(self) -> list[Path]:
        return [self.path / name for name in folders.documents(self.contents)]

    def missing(self) -> list[Path]:
        """What is still to be downloaded. A folder's index can name more once it is here."""
        if not self.snapshot:
            return []
        if self.is_gguf:
            wanted = list(shard_paths(self.path))
        else:
            format_ = folders.require_format(self.path, self.contents)
            required = format_.required(self.path, self.contents)
            wanted = self.documents() + [self.path / name for name in required]
        return [path for path in wanted if not path.exists()]

    def download(self, paths: Iterable[Path]) -> None:
        if self.snapshot:
            self.snapshot.complete(paths)

    def read_gguf(self, remote: type[RemoteFile] = RemoteFile) -> Gguf:
        """A shard that is still on the hub gives its header, and tensors that cannot be read."""
        snapshot = self.snapshot
        if not (snapshot and self.missing()):
            return read_gguf(self.path)
        return read_gguf(self.path, lambda path: parse_gguf(path, remote(snapshot, path)))


def find_model(text: str, revision: str | None = None, *, weights: bool = True) -> Location:
    """`revision` applies unless the name has one. Without `weights`, a folder needs none."""
    if path := existing_path(text):
        return _model_in_folder(path) if path.is_dir() else Location(path.parent, path.name)
    name = parse_hub_name(text)
    if entry := find_entry(text):
        short = HubName(entry.current_repository())
        name = replace(name, repository=entry.repository) if name else short
        revision = revision or entry.revision
    if name:
        name = replace(name, revision=name.revision or revision)
        return _find_on_hub(text, name, choose_model, weights)
    if "://" in text:
        raise LoadError(f"{text} is not the address of a model on the Hugging Face hub")
    if "/" in text or gguf_names.is_gguf(text):
        raise LoadError(f"{text} does not exist")
    if advice := ollama_advice(text):
        raise LoadError(advice)
    guesses = difflib.get_close_matches(text.lower(), CATALOGUE, n=1)
    advice = f"did you mean {guesses[0]}?" if guesses else "see `shunter list`"
    raise LoadError(f"{text!r} is not a catalogue name, a hub id or a path: {advice}")


def find_projector(text: str) -> Location:
    if path := existing_path(text):
        if path.is_dir():
            raise LoadError(f"{path} is a folder: --mmproj takes the projector's own file")
        return Location(path.parent, path.name)
    if name := parse_hub_name(text):
        return _find_on_hub(text, name, _choose_projector, weights=True)
    raise LoadError(f"{text} is missing")


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown ~user)


def existing_path(text: str) -> Path | None:
    path = user_path(text)
    # pathlib's test raises if the name is too long.
    return path.absolute() if text and os.path.exists(path) else None  # noqa: PTH110


def _model_in_folder(folder: Path) -> Location:
    """A folder whose only model is a GGUF file stands for that file."""
    names = folders.names_in(folder)
    if folders.has_weights(names):
        return Location(folder, "", names)
    if not gguf_names.find_models(names):  # Large models have a subfolder for each quantisation.
        names += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    models = gguf_names.find_models(names)
    if len(models) > 1:
        raise LoadError(f"{folder} holds several models; name one: {_listed(models)}")
    if not models:
        return Location(folder, "", names)
    log.info("%s is taken to mean %s", folder, models[0])
    return Location(folder, models[0], names)


def _find_on_hub(
    text: str, name: HubName, choose: Callable[[HubName, Sequence[str]], str], weights: bool
) -> Location:
    def location_in(snapshot: Snapshot) -> Location:
        return Location(snapshot.folder, choose(name, snapshot.names), snapshot.names, snapshot)

    if name.path and existing_path(str(PurePosixPath(text).parent)):
        raise LoadError(f"{text} does not exist")
    repository = Repository(name.repository, name.revision)
    snapshots, cached, whole = repository.cached(), [], []
    for snapshot in snapshots:
        with suppress(LoadError):  # Another commit may have it.
            cached.append(location := location_in(snapshot))
            whole += [] if location.missing() else [location]
    begun = (each for each in cached if each.snapshot is snapshots[0] and _begun(each, weights))
    found = _as_before(whole) if whole else next(begun, None)
    if found and found.snapshot and not found.snapshot.listed:
        found = location_in(found.snapshot.with_list())
    if not found:
        found = location_in(_ask(repository, snapshots))
    elif found.root != snapshots[0].folder:
        log.info("%s stays at commit %s, from which it was downloaded", name, found.root.name)
    if found.is_gguf and found.name != name.path:
        log.info("%s is taken to mean %s", name, found.name)
    return found


def _ask(repository: Repository, cached: Sequence[Snapshot]) -> Snapshot:
    try:
        newest = repository.ask()
    except HubError as error:
        whole = {
            name
            for each in cached
            for name in gguf_names.find_models(each.names)
            if all(path.exists() for path in shard_paths(each.folder / name))
        }
        if whole:
            raise HubError(f"{error}. The cache has only {_listed(whole)}") from error
        raise
    newest.record()
    return newest


def _as_before(whole: Sequence[Location]) -> Location:
    """A later commit may have a better default, but a name keeps the file that it first meant.

    A commit without a list has only what another program fetched, which the name never meant.
    """
    listed = (each for each in whole if each.snapshot and each.snapshot.listed)
    first = min(listed, key=lambda each: each.path.lstat().st_mtime_ns, default=whole[0])
    return next(each for each in whole if each.name == first.name)


def _begun(location: Location, weights: bool) -> bool:
    """Whether it is a folder to complete from its cached commit, rather than from the newest."""
    if location.is_gguf or not any(path.exists() for path in location.documents()):
        return False
    unknown = location.snapshot is not None and not location.snapshot.listed
    return not weights or unknown or folders.has_weights(location.contents)


def choose_model(name: HubName, names: Sequence[str]) -> str:
    if gguf_names.is_gguf(name.path):
        return _named_gguf(name, names)
    folder = name.path
    if folder in names:
        folder, _, file = folder.rpartition("/")
        if not _STANDS_FOR_ITS_FOLDER.fullmatch(file):
            raise _not_a_model(name, [name.path])
    contents = _within(names, folder)
    if not name.label and folders.has_weights(contents):
        return folder
    if models := gguf_names.find_models(contents):
        return _by_label(name, [str(PurePosixPath(folder, each)) for each in models], names)
    if not name.label and folders.is_described(contents):
        return folder
    raise _not_a_model(name, contents or names)


def _choose_projector(name: HubName, names: Sequence[str]) -> str:
    if gguf_names.is_gguf(name.path):
        return _named_gguf(name, names)
    if projectors := gguf_names.find_projectors(_within(names, name.path)):
        return _by_label(name, [str(PurePosixPath(name.path, each)) for each in projectors], names)
    raise LoadError(f"{name} has no projector")


def _named_gguf(name: HubName, names: Sequence[str]) -> str:
    if name.path not in names:
        others = gguf_names.find_models(names) + gguf_names.find_projectors(names)
        raise LoadError(f"{name.repository} has no {name.path}; it has {_listed(others)}")
    return _by_label(name, [gguf_names.first_shard(name.path)], names)


def _by_label(name: HubName, files: Sequence[str], names: Sequence[str]) -> str:
    if not name.label:
        return files[0]
    if matches := gguf_names.labelled(files, name.label):
        return matches[0]
    if pieces := [each for each in gguf_names.labelled(names, name.label) if ".gguf.part" in each]:
        raise _not_a_model(name, pieces)
    where = replace(name, label=None)
    raise LoadError(f"{where} has no GGUF file labelled {name.label}; it has {_listed(files)}")


def _not_a_model(name: HubName, files: Sequence[str]) -> LoadError:
    if pieces := [file for file in files if ".gguf.part" in file]:
        return LoadError(
            f"{name} is published in raw pieces, such as {min(pieces)}: "
            "download them, join them with cat, and serve that file"
        )
    wanted = "a GGUF model" if name.label else f"a GGUF model or a folder with {folders.MARKERS}"
    return LoadError(f"{name} is not {wanted}; found {_listed(files)}")


def _within(names: Iterable[str], folder: str) -> list[str]:
    prefix = folder and f"{folder}/"
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _listed(names: Collection[str]) -> str:
    rest = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(sorted(names)[:_MOST_SHOWN]) + rest or "none"
