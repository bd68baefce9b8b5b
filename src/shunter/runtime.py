"""Wires a checkpoint, its model, a back end and an engine together."""

import hashlib
import logging
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from shunter.backends.base import Backend, Capacity, Program, Progress
from shunter.backends.choice import choose_backend
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.gguf.projector import with_projector
from shunter.checkpoints.pins import open_pinned
from shunter.engine import Engine, Limits
from shunter.errors import LoadError
from shunter.models import Model, load_model
from shunter.settings import Precision, Settings, Speculation
from shunter.vision import ImageReader, Tower

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Runtime:
    settings: Settings
    checkpoint: Checkpoint
    model: Model
    report: LoadReport
    backend: Backend
    program: Program
    engine: Engine
    fingerprint: str
    """Equal for two runtimes only if they answer every request alike."""
    image_reader: ImageReader | None = None
    tower: Tower | None = None
    """Like the reader, None for a model that reads only text."""


def start(
    settings: Settings, checkpoint: Checkpoint | None = None, progress: Progress | None = None
) -> Runtime:
    """Loads the model and starts its engine, which the caller must close."""
    checkpoint = checkpoint or open_pinned(settings.model, settings.checkpoint, settings.pins)
    if settings.mmproj:
        checkpoint = with_projector(checkpoint, Path(settings.mmproj).expanduser())
    model, report = load_model(checkpoint)
    if model.needs_float32 and settings.dtype is Precision.AUTO:
        settings = replace(settings, dtype=Precision.FLOAT32)
    limits = _limits(settings, model)
    capacity = Capacity(
        rows=limits.rows,
        sequences=limits.sequences,
        context=limits.context,
        blocks=settings.max_kv_blocks,
        slots=limits.slots,
    )
    backend = choose_backend(settings, model.plan, capacity)
    reader = tower = None
    if model.vision:
        reader = ImageReader(model.vision, settings.allowed_media_domains)
        # The tower comes first, because the program takes what memory is left.
        tower = Tower(model.vision, backend.load_function)
    elif settings.allowed_media_domains:
        log.warning("--allowed-media-domains has no effect: this model reads only text")
    program = backend.load(model.plan, capacity, progress)
    engine = Engine(model.plan, program, limits)
    # Pillow's releases decode and resize some images to different pixels.
    packages = ("shunter", "pillow") if model.vision else ("shunter",)
    identity = (*map(version, packages), checkpoint.digest(), backend.arithmetic, engine.context)
    fingerprint = "fp_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return Runtime(
        settings, checkpoint, model, report, backend, program, engine, fingerprint, reader, tower
    )


def _limits(settings: Settings, model: Model) -> Limits:
    context = settings.max_model_len or model.context_length
    if context > model.context_length:
        raise LoadError(
            f"--max-model-len {context} is more than the model's {model.context_length} positions"
        )
    # A sliding or bidirectional model reads a whole window at once.
    whole = model.slides or model.plan.bidirectional
    return Limits(
        context=context,
        rows=max(settings.chunk_size, context if whole else 1),
        sequences=settings.max_batch_size,
        queue=settings.max_queue,
        prefix_caching=settings.prefix_caching,
        draft=settings.draft if settings.speculative is Speculation.NGRAM else 0,
        slides=model.slides,
        recurrent=model.plan.recurrent,
        bidirectional=model.plan.bidirectional,
    )
