"""All of a load that comes before the weights are read, and what it says of the memory needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shunter import drafts, resolution
from shunter.adapters import AdapterFiles
from shunter.backends.base import Backend
from shunter.backends.cpu import CpuBackend
from shunter.backends.limits import Demand, Limits
from shunter.backends.selection import choose_backend
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.pins import open_pinned
from shunter.checkpoints.preflight import Preflight
from shunter.checkpoints.projectors import NO_MMPROJ
from shunter.engine.cache.disk import BUFFER_BYTES
from shunter.engine.speculation import draft_limits
from shunter.errors import LoadError, NoRoomError
from shunter.models import Model, find_family, load_model
from shunter.plan import Drafter
from shunter.plan.tensor import placeholder_values
from shunter.progress import in_units
from shunter.settings import Settings, Speculation, no_effect
from shunter.vision import Tower


@dataclass(frozen=True, slots=True)
class Prepared:
    settings: Settings
    """Resolved as far as the model decides."""
    checkpoint: Checkpoint
    model: Model
    report: LoadReport
    limits: Limits
    draft: drafts.Draft
    adapter_files: AdapterFiles

    def set_aside(self, backend: Backend) -> tuple[Tower | None, Limits]:
        """The tower comes before the program, which takes what memory is left."""
        vision = self.model.vision
        tower = Tower(vision, backend.load_function) if vision else None
        reserved = backend.promised_bytes + self.adapter_files.nbytes
        reserved += BUFFER_BYTES if self.settings.cache_dir else 0
        return tower, replace(self.limits, reserved_bytes=self.limits.reserved_bytes + reserved)

    def forecast(self) -> str:
        """Says how the model would lie in the memory that is free now, or raises `NoRoomError`."""
        with _silence():
            backend = choose_backend(self.settings, self.model.plan, self.limits)
        if not isinstance(backend, CpuBackend):
            return f"It will run on {backend.description}"
        needs, budget = backend.budget(self.model.plan, self._beside_the_rest(backend))
        if budget.expert_cache is None:
            verdict = f"It fits in memory, with {in_units(needs.dense + needs.experts)} of weights"
        else:
            verdict = (
                f"It will stream its {in_units(needs.experts)} of experts from disk, through a "
                f"cache of {in_units(budget.expert_cache)}"
            )
        asked = self.limits.context
        if (window := resolution.window_within(budget.blocks, asked, self.model)) < asked:
            verdict += f". The window is cut to {window:,} of its {asked:,} tokens"
        return verdict

    def demand(self) -> Demand:
        """On the CPU. A drafting layer is given up before the model is refused."""
        backend, plan = CpuBackend(self.settings), self.model.plan
        alone = backend.demand(plan, limits := self._beside_the_rest(backend))
        if isinstance(self.draft, Drafter):
            return replace(backend.demand(plan, limits, self.draft), least=alone.least)
        return alone

    def _beside_the_rest(self, backend: CpuBackend) -> Limits:
        _, limits = self.set_aside(backend)
        if not isinstance(self.draft, Model):
            return limits
        own = draft_limits(self.draft.plan, self.draft.context_length, limits)
        taken = backend.draft_bytes(self.draft.plan, own)
        return replace(limits, reserved_bytes=limits.reserved_bytes + taken)


def prepare(
    settings: Settings, checkpoint: Checkpoint | None = None, *, must_fit: bool = True
) -> Prepared:
    """Downloads what the settings name, unless a `checkpoint` stands in for the model's files.

    With `must_fit`, a model that would be refused for lack of memory is not downloaded.
    """
    checkpoint = _as_asked(checkpoint or _open(settings, must_fit), settings)
    model, report = load_model(checkpoint)
    if settings.mmproj == NO_MMPROJ and not checkpoint.gguf:
        if not model.vision:
            no_effect("--no-mmproj", "this model reads only text")
        model = replace(model, vision=None)
    settings = resolution.for_model(settings, model)
    limits = resolution.limits(settings, model)
    draft = drafts.find(settings, checkpoint, model)
    adapter_files = AdapterFiles(settings, checkpoint, model, report)
    return Prepared(settings, checkpoint, model, report, limits, draft, adapter_files)


def _open(settings: Settings, must_fit: bool) -> Checkpoint:
    preflight = Preflight(
        find_family,
        lambda each: load_model(_as_asked(each, settings)),
        partial(_foresee, settings, must_fit),
    )
    return open_pinned(
        settings.model, settings.checkpoint, settings.pins, settings.mmproj, preflight
    )


def _foresee(settings: Settings, must_fit: bool, preview: Checkpoint) -> str:
    """What would take further downloads is left out, so a refusal here is one at the load too."""
    alone = replace(settings, draft_model=None, lora_modules={}, speculative=Speculation.OFF)
    try:
        with _silence(), placeholder_values(), np.errstate(all="ignore"):
            return prepare(alone, preview).forecast()
    except NoRoomError as error:
        if must_fit:
            raise
        return f"It will be refused here: {error}"
    except LoadError:  # The placeholders may be to blame.
        return "Whether it fits in memory is known only afterwards"


def _as_asked(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    window = settings.max_model_len
    return replace(checkpoint, max_model_len=window, task=settings.task, pooling=settings.pooling)


@contextmanager
def _silence() -> Iterator[None]:
    """For a rehearsal of steps that log what they decide when they run for real."""
    logger = logging.getLogger("shunter")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
