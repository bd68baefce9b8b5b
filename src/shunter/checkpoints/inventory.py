"""The models in the hub's cache, each by a name that leads to it. It touches no network."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import CachedRepoInfo, constants

from shunter.checkpoints import folders, gguf_names, safetensors
from shunter.checkpoints.catalogue import CATALOGUE, find_entry
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import reading
from shunter.checkpoints.gguf_file import shard_paths
from shunter.checkpoints.hub import WEIGHTS, Repository, Snapshot
from shunter.checkpoints.hub_names import HubName
from shunter.checkpoints.locations import Location, choose_model
from shunter.checkpoints.transfer import Blob
from shunter.errors import LoadError
from shunter.progress import in_units

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    size: int
    """Of what is on disk."""
    note: str


@dataclass(frozen=True, slots=True)
class Inventory:
    folder: Path
    size: int
    models: Sequence[Stored]
    others: Sequence[str]
    """The repositories that have none."""


def take_inventory(find_family: Callable[[Config], object]) -> Inventory:
    """`find_family` raises `LoadError` for a family that cannot be served."""
    folder = Path(constants.HF_HUB_CACHE).expanduser()
    if not folder.is_dir():
        return Inventory(folder, 0, [], [])
    with reading(folder):
        cache = huggingface_hub.scan_cache_dir(folder)
    for warning in cache.warnings:
        log.warning("Part of the cache is not listed: %s", warning)
    models, others = [], []
    for repository in sorted(cache.repos, key=lambda each: each.repo_id.lower()):
        if repository.repo_type == "model":
            models += (found := list(_in_repository(repository, find_family)))
            others += [] if found else [repository.repo_id]
    unfinished = sum(path.stat().st_size for path in folder.glob("*/blobs/*.incomplete"))
    return Inventory(folder, cache.size_on_disk + unfinished, models, others)


def _in_repository(
    about: CachedRepoInfo, find_family: Callable[[Config], object]
) -> Iterator[Stored]:
    entry = find_entry(about.repo_id)
    default = Repository(about.repo_id, entry.revision if entry else None)
    unnamed = [snapshot.folder.name for snapshot in default.cached()]
    refs = {each.commit_hash: min(each.refs, default=None) for each in about.revisions}
    taken = set()
    for commit in [*unnamed, *sorted(refs.keys() - set(unnamed))]:
        for snapshot in Repository(about.repo_id, commit).cached():
            blobs = snapshot.cached_blobs()
            for location in _locations(snapshot):
                if not (measured := _measure(location, blobs, find_family)):
                    continue
                name, (size, notes) = _name_of(location, about.repo_id), measured
                if commit not in unnamed or name in taken:
                    ref = refs.get(commit) or ""
                    is_plain = ref and ref != "main" and "/" not in ref.removeprefix("refs/pr/")
                    name = replace(name, revision=ref if is_plain else commit)
                taken.add(name)
                short = (key for key, each in CATALOGUE.items() if each.repository == str(name))
                yield Stored(str(name), size, "; ".join([*notes, *(f"also {s}" for s in short)]))


def _locations(snapshot: Snapshot) -> Iterator[Location]:
    names = snapshot.names
    parents = {name.rpartition("/")[0] for name in names if name.endswith(WEIGHTS)}
    whole = [Location(snapshot.folder, parent, names, snapshot) for parent in sorted(parents)]
    models = [each for each in whole if folders.has_weights(each.contents) or _is_adapter(each)]
    # The subfolders of an embedder are its modules.
    yield from models[:1] if models and not models[0].name else models
    for file in sorted(
        {gguf_names.first_shard(name) for name in names if gguf_names.is_gguf(name)}
    ):
        yield Location(snapshot.folder, file, names, snapshot)


def _is_adapter(location: Location) -> bool:
    return "adapter_config.json" in location.contents


def _measure(
    location: Location, blobs: Mapping[Path, Blob], find_family: Callable[[Config], object]
) -> tuple[int, list[str]] | None:
    """Its size and what else is to be said of it. None if none of its weights can be of use."""
    notes = []
    if location.is_gguf:
        missing, paths = location.missing(), set(shard_paths(location.path))
        if location.name in gguf_names.find_projectors(location.names):
            notes.append("a projector")
        elif location.name not in gguf_names.find_models(location.names):
            notes.append("goes with a model")
    elif _is_adapter(location):
        missing, paths = [], set(location.path.glob("adapter_*"))
        notes.append("an adapter")
    else:
        try:
            missing = location.missing()
            format_ = folders.require_format(location.path, location.contents)
            marker = location.path / format_.marker
            if format_ is safetensors.FORMAT and marker.exists():
                find_family(Config.read(marker))
            required = format_.required(location.path, location.contents)
        except LoadError:
            return None
        paths = {*location.documents(), *(location.path / name for name in required)}
    stored = {path: path.stat().st_size for path in paths if path.exists()}
    stored |= {path: blobs[path].stored for path in missing if path in blobs}
    if not any(size for path, size in stored.items() if path.suffix.lower() in WEIGHTS):
        return None
    if missing:
        total = sum(blobs[path].size for path in paths if path in blobs)
        notes.insert(0, f"partial, of {in_units(total)}" if total else "partial")
    return sum(stored.values()), notes


def _name_of(location: Location, repository: str) -> HubName:
    """A GGUF file goes by its label if that means it and no other."""
    if label := location.is_gguf and gguf_names.label_of(location.name):
        with suppress(LoadError):
            if (
                choose_model(name := HubName(repository, label=label), location.names)
                == location.name
            ):
                return name
    return HubName(repository, path=location.name)
