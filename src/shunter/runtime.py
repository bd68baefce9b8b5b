"""Wires a checkpoint, its model, a back end and an engine together."""

import hashlib
import logging
from dataclasses import dataclass, replace
from importlib.metadata import version

from shunter.backends.base import Backend, Program, Progress
from shunter.backends.choice import load_on_best_backend
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.digests import unchanged
from shunter.checkpoints.pins import open_pinned
from shunter.engine import Engine
from shunter.errors import LoadError
from shunter.models import Model, load_model
from shunter.plan import Plan
from shunter.settings import Precision, Settings, Speculation
from shunter.vision import ImageReader, Tower

log = logging.getLogger(__name__)

SNAPSHOTS = 8
"""Recurrent states kept for prefix hits. One can be tens of megabytes, so there are few."""

_PACKAGES = ("shunter", "tokenizers", "jinja2", "llguidance", "numpy")
"""Another release can give other tokens, prompts, masks or RoPE angles. Pillow's, other pixels."""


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
    """Loads the model and starts its engine, which the caller must close.

    A `checkpoint` stands in for all the files that `settings` name.
    """
    checkpoint = checkpoint or open_pinned(
        settings.model, settings.checkpoint, settings.pins, settings.mmproj
    )
    model, report = load_model(checkpoint)
    if model.needs_float32 and settings.dtype is Precision.AUTO:
        settings = replace(settings, dtype=Precision.FLOAT32)
    asked = _asked_limits(settings, model)
    reader = ImageReader(model.vision, settings.allowed_media_domains) if model.vision else None

    def load(backend: Backend) -> tuple[Tower | None, Program]:
        # The tower comes first, because the program takes what memory is left.
        tower = Tower(model.vision, backend.load_function) if model.vision else None
        return tower, backend.load(model.plan, asked, progress)

    # The digest must be that of the bytes that were loaded.
    with unchanged(checkpoint.files):
        backend, (tower, program) = load_on_best_backend(settings, model.plan, asked, load)
        digest = checkpoint.digest()
    engine = Engine(model.plan, program, _final_limits(asked, model.plan, program))
    _report_unused(settings, model, asked, engine)
    fingerprint = _fingerprint(digest, model, backend, engine)
    return Runtime(
        settings, checkpoint, model, report, backend, program, engine, fingerprint, reader, tower
    )


def _asked_limits(settings: Settings, model: Model) -> Limits:
    for name, least in ("max_batch_size", 1), ("max_model_len", 0), ("max_kv_blocks", 0):
        if (getattr(settings, name) or 0) < least:
            raise LoadError(f"{name} must be positive, not {getattr(settings, name)}")
    context = settings.max_model_len or model.context_length
    if context > model.context_length:
        raise LoadError(
            f"--max-model-len {context} is more than the model's {model.context_length} positions"
        )
    # A sliding or bidirectional model reads a whole window at once.
    whole = model.slides or model.plan.bidirectional
    snapshots = SNAPSHOTS if settings.prefix_caching else 0
    return Limits(
        context=context,
        rows=max(settings.chunk_size, context if whole else 1),
        sequences=settings.max_batch_size,
        blocks=settings.max_kv_blocks or 0,
        slots=settings.max_batch_size + snapshots if model.plan.recurrent else 0,
        queue=settings.max_queue,
        prefix_caching=settings.prefix_caching and not model.plan.bidirectional,
        draft=settings.draft if settings.speculative is Speculation.NGRAM else 0,
        slides=model.slides,
    )


def _final_limits(asked: Limits, plan: Plan, program: Program) -> Limits:
    """Settles what depends on the memory that the back end found."""
    context = asked.context
    if not plan.bidirectional and program.blocks * BLOCK_SIZE < context:
        # Any one request must fit alone, or it could wait for ever.
        context = program.blocks * BLOCK_SIZE
        log.warning("The KV pool limits the context to %d tokens", context)
    # Recurrent state cannot take a wrong guess back, and guesses would cost disk reads.
    drafts = plan.head is not None and not plan.recurrent and not program.streams_experts
    draft = asked.draft if drafts else 0
    return replace(asked, context=context, blocks=program.blocks, draft=draft)


def _report_unused(settings: Settings, model: Model, limits: Limits, engine: Engine) -> None:
    usual = Settings(settings.model)
    if settings.allowed_media_domains and not model.vision:
        log.warning("--allowed-media-domains has no effect: this model reads only text")
    if settings.chunk_size not in (0, usual.chunk_size, limits.rows):
        log.warning("--chunk-size has no effect: this model reads a whole window at once")
    if limits.draft not in (0, usual.draft) and not engine.speculates:
        log.warning(
            "--draft has no effect: recurrent, streamed and decision models do not speculate"
        )


def _fingerprint(digest: str, model: Model, backend: Backend, engine: Engine) -> str:
    packages = (*_PACKAGES, "pillow") if model.vision else _PACKAGES
    identity = (*map(version, packages), digest, backend.arithmetic, engine.context)
    return "fp_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
