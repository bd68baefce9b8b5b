"""Refuses a model from its config and headers, before its weights are downloaded.

The checks are those of the real load, run on tensors whose files are not there yet.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shunter.checkpoints import folders, gguf, safetensors
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.hub import WEIGHTS, HubError, Snapshot
from shunter.checkpoints.locations import Location
from shunter.checkpoints.remote_file import RemoteFile
from shunter.checkpoints.sources import download
from shunter.errors import LoadError, NoRoomError
from shunter.plan import Tensor
from shunter.progress import in_units

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Preflight:
    """Its functions come from the families, and raise `LoadError` for what they cannot serve."""

    find_family: Callable[[Config], object]
    load_model: Callable[[Checkpoint], object]
    foresee: Callable[[Checkpoint], str] | None = None
    """Says whether it will fit in memory."""

    def check(self, model: Location, projector: Location | None) -> None:
        if model.snapshot and not model.is_gguf:
            folders.refuse_adapter(model.path, model.contents)
        missing = model.missing() + (projector.missing() if projector else [])
        if not any(path.suffix.lower() in WEIGHTS for path in missing):
            return
        try:
            if checkpoint := self._preview(model):
                mmproj = projector.read_gguf() if projector else None
                self.try_loading(checkpoint := gguf.with_mmproj(checkpoint, mmproj))
                checkpoint.vocabulary()
                self._announce(model, projector, checkpoint)
        except HubError as error:  # If the download cannot work either, it will say so.
            log.info("The model could not be checked before its download: %s", error)
        except NoRoomError as error:
            raise NoRoomError(
                f"{error} (no weights were downloaded; `shunter pull --ignore-memory` fetches them "
                "for another machine)"
            ) from None
        except LoadError as error:
            raise LoadError(f"{_briefly(error, model)} (no weights were downloaded)") from None

    def try_loading(self, checkpoint: Checkpoint) -> None:
        """It goes as far as the first value that it would have to download."""
        try:
            self.load_model(checkpoint)
        except LoadError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise

    def _announce(self, model: Location, projector: Location | None, preview: Checkpoint) -> None:
        blobs, snapshots = [], []
        for each in model, projector:
            if each and each.snapshot and (missing := each.missing()):
                blobs += each.snapshot.blobs(missing)
                snapshots.append(each.snapshot)
        if not snapshots:  # The preview has fetched the last of it.
            return
        size = in_units(sum(blob.size - blob.stored for blob in blobs))
        heading = f"{snapshots[0].repository.name}: {size} to download"
        try:
            log.info("%s", f"{heading}. {self.foresee(preview)}" if self.foresee else heading)
        except NoRoomError:
            log.info("%s. It will be refused here", heading)
            raise
        snapshots[0].require_disk(blobs)

    def _preview(self, model: Location) -> Checkpoint | None:
        if model.is_gguf:
            return gguf.open_gguf(model.read_gguf())
        snapshot, path = model.snapshot, model.path / safetensors.FORMAT.marker
        if not snapshot or folders.find_format(model.contents) is not safetensors.FORMAT:
            return None
        model.download([path])
        self.find_family(Config.read(path))
        folders.refuse_pickles(model.path, model.contents)
        download(model, weights=False)
        return safetensors.open_folder(model.path, model.contents, partial(_read_header, snapshot))


def _read_header(snapshot: Snapshot, shard: Path) -> dict[str, Tensor]:
    if shard.exists():
        return safetensors.read_safetensors(shard)
    return safetensors.parse_safetensors(shard, RemoteFile(snapshot, shard))


def _briefly(error: LoadError, model: Location) -> str:
    """A file that was never downloaded is better known by its name on the hub."""
    if not model.snapshot:
        return str(error)
    return str(error).replace(str(model.root), model.snapshot.repository.name)
