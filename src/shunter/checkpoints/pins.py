"""The package gate: a checkpoint opens only if its files are the ones that were pinned.

Pins are held by the server. A list of digests inside a package proves nothing about it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shunter.checkpoints.catalogue import find_entry
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.digests import unchanged
from shunter.checkpoints.documents import reading
from shunter.checkpoints.gguf import with_mmproj
from shunter.checkpoints.gguf_file import shard_paths
from shunter.checkpoints.locations import (
    Location,
    existing_path,
    find_model,
    find_projector,
    user_path,
)
from shunter.checkpoints.preflight import Preflight
from shunter.checkpoints.projectors import NO_MMPROJ, find_own_projector, with_own_projector
from shunter.checkpoints.sources import download, open_path
from shunter.errors import LoadError

log = logging.getLogger(__name__)

NO_PINS = "none"

_BUILT_IN = Path(__file__).with_name("pinned")
_KEYS = {"revision", "identity", "files", "projector", "inert"}
_IDENTITY = ("model_type", "model_name")


@dataclass(frozen=True, slots=True)
class Pin:
    size: int | None
    sha256: str | None

    @staticmethod
    def of(path: Path) -> Pin:
        return Pin(path.stat().st_size, _sha256(path))

    @staticmethod
    def parse(entry: Config) -> Pin:
        size = entry.count("size", least=0, most=1 << 62) if "size" in entry else None
        sha256 = entry.text("sha256").lower() if "sha256" in entry or size is None else None
        if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256):
            raise entry.error("sha256", "must be 64 hexadecimal digits")
        return Pin(size, sha256)


@dataclass(frozen=True, slots=True)
class Pins:
    origin: Path
    files: Mapping[str, Pin]
    revision: str | None = None
    """What to fetch from the hub."""
    identity: Mapping[str, object] = field(default_factory=dict)
    """Keys of `config.json`. They only give a better reason than a digest that differs."""
    inert: frozenset[str] = frozenset()
    """Files that need no pin, because this model's answers cannot depend on them."""
    projector: Mapping[str, Pin] = field(default_factory=dict)
    """The files that `--mmproj` may name, wherever they lie."""

    @staticmethod
    def read(path: Path) -> Pins:
        document = Config.read(path)
        if unknown := document.values.keys() - _KEYS:
            raise document.error(min(unknown), "has no place in a pin file")
        if not (files := _parse_files(document, "files")):
            raise document.error("files", "is missing")
        return Pins(
            path,
            files,
            document.text("revision", "") or None,
            document.section("identity").values,
            frozenset(document.list_of(str, "inert", [])),
            _parse_files(document, "projector"),
        )

    def open(self, path: Path, projector: Path | None = None) -> Checkpoint:
        """Of the pinned files, only `config.json` is parsed before it has been checked."""
        folder = path if path.is_dir() else path.parent
        files = {folder / name: pin for name, pin in self.files.items()}
        for file in shard_paths(projector) if projector else ():
            if file.name in self.projector:
                files[file] = self.projector[file.name]
            elif file.absolute() not in files:
                raise self._unpinned(file, path, projector)
        with reading(folder):
            if path.is_dir():
                self._check_folder(folder)
            self._check_sizes(files)
            with unchanged(files):
                self._check_digests(files)
                checkpoint = open_path(path)
        for file in checkpoint.files:
            if checkpoint.name_of(file) not in self.files.keys() | self.inert:
                raise self._unpinned(file, path, projector)
        return checkpoint

    def check_projector(self, projector: Location) -> None:
        """For one that was not named to `open`."""
        files = {file: self.projector.get(file.name) for file in shard_paths(projector.path)}
        pinned = {file: pin for file, pin in files.items() if pin}
        if unpinned := files.keys() - pinned.keys():
            raise self._refusal(min(unpinned), "has no pin")
        with reading(projector.path):
            self._check_sizes(pinned)
            self._check_digests(pinned)

    def _check_folder(self, folder: Path) -> None:
        for entry in sorted(folder.iterdir()):
            if entry.is_symlink() and entry.is_dir():
                raise self._refusal(entry, "is a symbolic link to a directory")
        found = _identity(folder)
        for key, wanted in self.identity.items():
            if key in found and found[key] != wanted:
                problem = f"is another model: its {key} is {found[key]!r}, not {wanted!r}"
                raise self._refusal(folder, problem)

    def _check_sizes(self, files: Mapping[Path, Pin]) -> None:
        for path, pin in files.items():
            if not path.is_file():
                raise self._refusal(path, "is missing")
            if pin.size not in (None, size := path.stat().st_size):
                raise self._refusal(path, f"has {size:,} bytes, not {pin.size:,}")

    def _check_digests(self, files: Mapping[Path, Pin]) -> None:
        """None is remembered: whoever can change a file may be able to change a cache too."""
        for path, pin in files.items():
            if pin.sha256 is None:
                log.warning("%s is checked by its size alone: it has no pinned digest", path.name)
            elif (digest := _sha256(path)) != pin.sha256:
                raise self._refusal(path, f"has SHA-256 {digest}, not {pin.sha256}")

    def _unpinned(self, file: Path, model: Path, projector: Path | None) -> LoadError:
        images = ["--mmproj", str(projector)] if projector else []
        pins = self.origin.name if self.origin.parent == _BUILT_IN else str(self.origin)
        command = shlex.join(["shunter", "verify", str(model), *images, "--write-pins", pins])
        problem = f"would be read, but has no pin: if you trust the files, run `{command}`"
        return self._refusal(file, problem)

    def _refusal(self, path: Path, problem: str) -> LoadError:
        return LoadError(f"{path} {problem} (pinned by {self.origin.name}; see --pins)")


def open_pinned(
    model: str,
    source: str | None = None,
    pins: str | None = None,
    mmproj: str | None = None,
    preflight: Preflight | None = None,
) -> Checkpoint:
    """Opens `model`, from `source` if given. `pins` is a file, `NO_PINS`, or None for our own.

    `mmproj` is a name, `NO_MMPROJ`, or None for the model's own projector. That one is taken only
    with a `preflight`, which can tell whether it runs.
    """
    if pins is not None and not pins.strip():
        raise LoadError(f"--pins is empty: name a pin file, or {NO_PINS!r} for no checks")
    if pins == NO_PINS:
        log.warning("The package gate is off: the model's files are not checked")
        gate = None
    else:
        gate = Pins.read(user_path(pins)) if pins else _built_in_for_name(model)
    found = find_model(source or model, gate.revision if gate else None)
    named = find_projector(mmproj) if mmproj and mmproj != NO_MMPROJ else None
    if preflight and not gate:  # It would parse files that the gate has not checked.
        preflight.check(found, named)
    path, projector = download(found), download(named) if named else None
    if pins != NO_PINS:
        gate = gate or _built_in_for_folder(path)
    checkpoint = gate.open(path, projector) if gate else open_path(path)
    if mmproj or not preflight:
        return with_mmproj(checkpoint, named.read_gguf() if named else None)
    if own := find_own_projector(found, gate.projector if gate else None):
        check_pin = gate.check_projector if gate else lambda _: None
        return with_own_projector(checkpoint, own, preflight.try_loading, check_pin)
    return checkpoint


def write_pins(checkpoint: Checkpoint, path: Path) -> None:
    # The hub's cache keeps each revision in a folder named after its commit.
    snapshot = re.search(r"/snapshots/([0-9a-f]{40})(/|$)", checkpoint.path.as_posix())
    projector = checkpoint.mmproj.files if checkpoint.mmproj else ()
    own = [file for file in checkpoint.files if file not in projector]
    try:
        document = {
            "revision": snapshot and snapshot[1],
            "identity": _identity(checkpoint.path),
            "files": {checkpoint.name_of(file): asdict(Pin.of(file)) for file in own},
        }
        if projector:
            document["projector"] = {file.name: asdict(Pin.of(file)) for file in projector}
        path.write_text(json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise LoadError(f"cannot write pins: {error.filename}: {error.strerror}") from None


def _parse_files(document: Config, key: str) -> dict[str, Pin]:
    listed = document.section(key)
    for name in listed.values:
        if {"", ".", ".."} & set(name.split("/")) or not name.isprintable():
            raise document.error(key, f"names {name!r}, which is not a file in one folder's tree")
    return {name: Pin.parse(listed.section(name)) for name in listed.values}


def _built_in_for_name(model: str) -> Pins | None:
    entry = find_entry(model)
    if entry is None or existing_path(model):
        return None
    path = _BUILT_IN / f"{entry.repository.partition('/')[2]}.json"
    return Pins.read(path) if path.exists() else None


def _built_in_for_folder(folder: Path) -> Pins | None:
    model_type = _identity(folder).get("model_type")
    built_in = map(Pins.read, sorted(_BUILT_IN.glob("*.json")))
    return next((pins for pins in built_in if pins.identity["model_type"] == model_type), None)


def _identity(folder: Path) -> dict[str, object]:
    try:
        config = Config.read(folder / "config.json")
    except LoadError:  # Its pin, or its format, will say what is wrong with it.
        return {}
    return {key: config.values[key] for key in _IDENTITY if key in config}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
