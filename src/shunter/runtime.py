"""Wires a checkpoint, its model, a back end and an engine together."""

import hashlib
import logging
from dataclasses import dataclass, replace
from importlib.metadata import version

from shunter import arithmetic, drafts, resolution
from shunter.adapters import AdapterFiles, Adapters
from shunter.backends.base import Backend, Program, Progress
from shunter.backends.selection import load_on_best_backend
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.digests import unchanged
from shunter.checkpoints.pins import open_pinned
from shunter.checkpoints.preflight import Preflight
from shunter.checkpoints.projectors import NO_MMPROJ
from shunter.engine import Engine
from shunter.engine.cache.disk import BUFFER_BYTES, Folder, Store
from shunter.engine.speculation import Proposer
from shunter.models import Model, find_family, load_model
from shunter.models.model import Decisions, Embedding, Reranking
from shunter.settings import Settings, no_effect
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
    checkpoint = _as_asked(checkpoint or _open(settings), settings)
    model, report = load_model(checkpoint)
    if settings.mmproj == NO_MMPROJ and not checkpoint.gguf:
        if not model.vision:
            no_effect("--no-mmproj", "this model reads only text")
        model = replace(model, vision=None)
    settings = resolution.for_model(settings, model)
    asked = resolution.limits(settings, model)
    folder = Folder(settings.cache_dir, settings.cache_dir_mb << 20) if settings.cache_dir else None
    draft = drafts.find(settings, checkpoint, model)
    adapter_files = AdapterFiles(settings, checkpoint, model, report)
    reader = ImageReader(model.vision, settings.allowed_media_domains) if model.vision else None

    def load(backend: Backend) -> tuple[Tower | None, Program, Proposer | None]:
        # The tower comes first, because the program takes what memory is left.
        tower = Tower(model.vision, backend.load_function) if model.vision else None
        if reserved := backend.promised_bytes:
            log.info("%d MB are set aside for images. --no-mmproj does without", reserved >> 20)
        reserved += adapter_files.nbytes + (BUFFER_BYTES if folder else 0)
        limits = replace(asked, reserved_bytes=reserved)
        return tower, *drafts.load(backend, model.plan, limits, draft, progress)

    # The digest must be that of the bytes that were loaded.
    with unchanged(checkpoint.files):
        backend, (tower, program, drafting) = load_on_best_backend(
            settings, model.plan, asked, load
        )
        digest = checkpoint.digest()
    settings = resolution.for_program(settings, model, backend, program)
    settings, proposers = drafts.proposers(settings, drafting)
    adapters = Adapters(adapter_files, program, settings.model)
    identity = _identity(digest, checkpoint, model, backend)
    store = Store(folder, identity, model.plan, program) if folder else None
    engine = Engine(model.plan, program, resolution.limits(settings, model), proposers, store)
    fingerprint = _fingerprint(identity, model, engine)
    return Runtime(
        settings,
        checkpoint,
        model,
        report,
        backend,
        program,
        adapters,
        engine,
        fingerprint,
        reader,
        tower,
    )


def _open(settings: Settings) -> Checkpoint:
    preflight = Preflight(find_family, lambda each: load_model(_as_asked(each, settings)))
    return open_pinned(
        settings.model, settings.checkpoint, settings.pins, settings.mmproj, preflight
    )


def _as_asked(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    window = settings.max_model_len
    return replace(checkpoint, max_model_len=window, task=settings.task, pooling=settings.pooling)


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
