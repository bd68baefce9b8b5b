"""Gives a GGUF model the projector that was published with it, if that can be run."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace

from shunter.checkpoints import gguf_names
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.gguf import with_mmproj
from shunter.checkpoints.hub import BRIEF_SECONDS
from shunter.checkpoints.locations import Location
from shunter.checkpoints.remote_file import KeptFile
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
            try_loading(with_mmproj(model, projector.read_gguf(KeptFile)))
            projector.snapshot.repository.ask(BRIEF_SECONDS)
            download(projector)
        check_pin(projector)
        try_loading(joined := with_mmproj(model, projector.read_gguf()))
    except LoadError as error:
        log.warning("Serving text only, without the projector %s: %s", projector.name, error)
        return model
    log.info("Images are read with %s. --no-mmproj does without", projector.name)
    return joined
