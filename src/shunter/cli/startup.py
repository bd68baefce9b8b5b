"""Loads a model for somebody who is watching: progress meanwhile, and a summary afterwards."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shunter import runtime
from shunter.backends.base import Progress
from shunter.backends.step import BLOCK_SIZE
from shunter.chat import ChatSettings
from shunter.chat.prompter import NO_TEMPLATE
from shunter.cli.flags import no_effect
from shunter.generation import Generator
from shunter.runtime import Runtime
from shunter.settings import Settings

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5.0


def start(settings: Settings) -> Runtime:
    began = time.monotonic()
    with _bar() if sys.stderr.isatty() else _log_lines() as progress:
        loaded = runtime.start(settings, progress=progress)
    _summarise(loaded, time.monotonic() - began)
    return loaded


def open_generator(loaded: Runtime, chat: ChatSettings, defaults: Mapping[str, float]) -> Generator:
    """Warns of the request flags that mean nothing to this model."""
    generator = Generator(loaded, chat, defaults)
    if loaded.model.plan.head and not generator.prompter.can_chat:
        log.warning("%s", NO_TEMPLATE)
    given = {
        "--chat-template": chat.template is not None,
        "--no-think": "enable_thinking" in chat.variables,
        "--no-context-management": not chat.context_management,
        "--temp": "temperature" in defaults,
        "--n-predict": "max_tokens" in defaults,
    }
    idle = {}
    if not generator.prompter.conventions.can_skip_thought:
        idle["--no-think"] = "the chat template has no reasoning to turn off"
    if generator.profile.last_message_only:
        idle |= dict.fromkeys(("--chat-template", "--no-think"), "this model uses no template")
    if loaded.engine.slides:
        idle["--no-context-management"] = "this model's window slides"
    if not loaded.model.plan.head:
        idle = dict.fromkeys(given, "this model generates no text")
    for name, reason in idle.items():
        if given[name]:
            no_effect(name, reason)
    return generator


@contextmanager
def _bar() -> Iterator[Progress]:
    """Appears only once weights are being read, which leaves the terminal to downloads before."""
    from rich import console, progress  # A server without a terminal never needs these.

    columns = ("Loading", progress.BarColumn(), progress.DownloadColumn())
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield advance
    finally:
        bar.stop()


@contextmanager
def _log_lines() -> Iterator[Progress]:
    latest = time.monotonic()

    def advance(done: int, total: int) -> None:
        nonlocal latest
        if time.monotonic() - latest >= LOG_INTERVAL_SECONDS:
            latest = time.monotonic()
            log.info("Loading: %d of %d MB", done >> 20, total >> 20)

    yield advance


def _summarise(loaded: Runtime, seconds: float) -> None:
    settings, report = loaded.settings, loaded.report
    stored = sorted({tensor.dtype.name for tensor in report.loaded})
    millions = loaded.model.parameter_count / 1e6
    log.info("Model: %s, %.1fM parameters, loaded in %.1f s", settings.model, millions, seconds)
    # Loading is strict: a tensor that is unknown or missing has stopped it before now.
    log.info("Tensors: %d loaded, %d skipped", len(report.loaded), len(report.skipped))
    log.info(
        "Precision: stored as %s, quantization %s, dtype %s",
        " and ".join(stored),
        settings.quantization,
        settings.dtype,
    )
    log.info(
        "Context: a window of %d tokens, and a KV pool of %d",
        loaded.engine.context,
        loaded.program.blocks * BLOCK_SIZE,
    )
