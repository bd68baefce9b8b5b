"""Gives a GGUF model the projector that was published with it, if that can be run."""

import hashlib
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

from shunter.checkpoints import gguf_names
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.digests import cache_folder
from shunter.checkpoints.gguf import with_mmproj
from shunter.checkpoints.hub import BRIEF_SECONDS, HubError, Snapshot
from shunter.checkpoints.locations import Location
from shunter.checkpoints.sources import download
from shunter.errors import LoadError

log = logging.getLogger(__name__)

NO_MMPROJ = "none"


def find_own_projector(model: Location, pinned: Collection[str] | None) -> Location | None:
    """`pinned` are the only names of files that may be read, if there are pins."""
    published = gguf_names.find_projectors(model.names) if model.is_gguf else []
    own = gguf_names.projectors_for(model.name, published)
    locations = [replace(model, name=name) for name in own]
    if allowed := [each for each in locations if pinned is None or each.path.name in pinned]:
        return min(allowed, key=lambda each: bool(each.missing()))
    if own:
        log.warning("Serving text only: the projector %s has no pin", own[0])
    elif published:
        log.warning("Serving text only: choose among %s with --mmproj", ", ".join(published))
    return None


def with_own_projector(
    model: Checkpoint,
    projector: Location,
    try_loading: Callable[[Checkpoint], None],
    check_pin: Callable[[Location], None],
) -> Checkpoint:
    """Nobody asked for the projector, so whatever is wrong with it leaves the model as it was."""
    try:
        if projector.snapshot and projector.missing():
            _try_header(model, projector, projector.snapshot, try_loading)
            download(projector)
        check_pin(projector)
        try_loading(joined := with_mmproj(model, projector.read_gguf()))
    except LoadError as error:
        log.warning("Serving text only, without the projector %s: %s", projector.name, error)
        return model
    log.info("Images are read with %s. --no-mmproj does without", projector.name)
    return joined


def _try_header(
    model: Checkpoint,
    projector: Location,
    snapshot: Snapshot,
    try_loading: Callable[[Checkpoint], None],
) -> None:
    """A refusal is remembered, so that later starts of this release ask the hub nothing."""
    subject = repr([version("shunter"), str(model.path), projector.name])
    note = cache_folder() / "refused-projectors" / hashlib.sha256(subject.encode()).hexdigest()
    with suppress(OSError, UnicodeDecodeError):
        if reason := note.read_text():
            raise LoadError(reason)
    snapshot.repository.ask(BRIEF_SECONDS)
    try:
        try_loading(with_mmproj(model, projector.read_gguf()))
    except LoadError as error:
        if not isinstance(error, HubError):
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(str(error))
        raise
