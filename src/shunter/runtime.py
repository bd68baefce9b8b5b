"""Wires a checkpoint, its model, a back end and an engine together."""

import hashlib
import logging
from dataclasses import dataclass
from importlib.metadata import version

from shunter import arithmetic, drafts, resolution
from shunter.adapters import Adapters
from shunter.backends.base import Backend, Program, Progress
from shunter.backends.selection import load_on_best_backend
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.digests import unchanged
from shunter.engine import Engine
from shunter.engine.cache.disk import Folder, Store
from shunter.engine.speculation import Proposer
from shunter.models import Model
from shunter.models.model import Decisions, Embedding, Reranking
from shunter.preparation import prepare
from shunter.settings import Settings
from shunter.vision import ImageReader, Tower

log = logging.getLogger(__name__)

_PACKAGES = ("tokenizers", "jinja2", "llguidance")
"""Another release can give other tokens, prompts or masks."""


@dataclass(frozen=True, slots=True)
class Runtime:
    settings: Settings
    """Resolved: as they hold, which is not always as they were asked for."""
    checkpoint: Checkpoint
    model: Model
    report: LoadReport
    backend: Backend
    program: Program
    adapters: Adapters
    engine: Engine
    fingerprint: str
    """Equal for two runtimes only if they answer every request alike."""
    image_reader: ImageReader | None = None
    tower: Tower | None = None
    """Like the reader, None for a model that reads only text."""


def start(
    settings: Settings, checkpoint: Checkpoint | None = None, progress: Progress | None = None
) -> Runtime:
    """Loads the model and starts its engine, which the caller must close.

    A `checkpoint` stands in for all the files that `settings` name.
    """
    prepared = prepare(settings, checkpoint)
    settings, checkpoint, model = prepared.settings, prepared.checkpoint, prepared.model
    folder = Folder(settings.cache_dir, settings.cache_dir_mb << 20) if settings.cache_dir else None
    reader = ImageReader(model.vision, settings.allowed_media_domains) if model.vision else None

    def load(backend: Backend) -> tuple[Tower | None, Program, Proposer | None]:
        tower, limits = prepared.set_aside(backend)
        if reserved := backend.promised_bytes:
            log.info("%d MB are set aside for images. --no-mmproj does without", reserved >> 20)
        return tower, *drafts.load(backend, model.plan, limits, prepared.draft, progress)

    # The digest must be that of the bytes that were loaded.
    with unchanged(checkpoint.files):
        backend, (tower, program, drafting) = load_on_best_backend(
            settings, model.plan, prepared.limits, load
        )
        digest = checkpoint.digest()
    settings = resolution.for_program(settings, model, backend, program)
    settings, proposers = drafts.proposers(settings, drafting)
    adapters = Adapters(prepared.adapter_files, program, settings.model)
    identity = _identity(digest, checkpoint, model, backend)
    store = Store(folder, identity, model.plan, program) if folder else None
    engine = Engine(model.plan, program, resolution.limits(settings, model), proposers, store)
    fingerprint = _fingerprint(identity, model, engine)
    return Runtime(
        settings,
        checkpoint,
        model,
        prepared.report,
        backend,
        program,
        adapters,
        engine,
        fingerprint,
        reader,
        tower,
    )


def _identity(digest: str, checkpoint: Checkpoint, model: Model, backend: Backend) -> str:
    """Equal for two runtimes only if the same tokens and pixels give them the same bits."""
    noise = version("numpy") if checkpoint.dummy_weights else None
    window = model.context_length  # It tells LongRoPE's two sets of factors apart.
    return repr((arithmetic.VERSION, digest, noise, backend.arithmetic, window))


def _fingerprint(identity: str, model: Model, engine: Engine) -> str:
    packages = [*_PACKAGES]
    if model.vision:
        packages.append("pillow")
    if isinstance(model.task, Decisions):
        packages.append("numpy")  # It computes the heads.
    described = identity, engine.context, *map(version, packages)
    if isinstance(model.task, Embedding | Reranking):  # Flags can change both.
        described += model.task.name, *model.task.pooling
    return "fp_" + hashlib.sha256(repr(described).encode()).hexdigest()[:16]
