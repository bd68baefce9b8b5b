"""Loads a model for somebody who is watching: progress meanwhile, and a summary afterwards."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shunter import runtime
from shunter.backends.base import Progress
from shunter.backends.step import BLOCK_SIZE
from shunter.chat import ChatSettings, Prompter
from shunter.chat.prompter import NO_TEMPLATE
from shunter.cli.requests import RequestDefaults
from shunter.generation import Generator
from shunter.runtime import Runtime
from shunter.settings import KvPrecision, Settings, no_effect, overrule

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5.0


def start(settings: Settings) -> Runtime:
    began = time.monotonic()
    with _bar() if sys.stderr.isatty() else _log_lines() as progress:
        loaded = runtime.start(settings, progress=progress)
    _summarise(loaded, time.monotonic() - began)
    return loaded


def open_generator(loaded: Runtime, chat: ChatSettings, defaults: RequestDefaults) -> Generator:
    """Warns of the request flags that mean nothing to this model."""
    generator = Generator(loaded, chat, defaults.as_fields())
    if not generator.prompter.can_chat:
        log.warning("%s", NO_TEMPLATE)
    if generator.task.last_message_only:
        chat = overrule(chat, "this model uses no template", "template")
    _warn_of_idle_variables(generator.prompter, chat.variables)
    if not generator.prompter.conventions.markup.end_of_thought:
        overrule(defaults, "this model does not think", "reasoning_budget")
    if generator.prompter.slides:
        overrule(chat, "this model's window slides", "context_management")
    return generator


def _warn_of_idle_variables(prompter: Prompter, variables: Mapping[str, object]) -> None:
    unused = prompter.task.last_message_only
    source = "" if unused else prompter.template.source
    switches = prompter.conventions.can_skip_thought and not unused
    for name, value in variables.items():
        if name == "enable_thinking":
            if not switches and not (value and "reasoning_effort" in variables):
                no_effect(
                    "--think" if value else "--no-think", "this model has no thought to switch"
                )
        elif name not in source:
            flag = "--reasoning-effort" if name == "reasoning_effort" else "--chat-template-kwargs"
            no_effect(flag, f"no chat template in use has the variable {name}")


@contextmanager
def _bar() -> Iterator[Progress]:
    """Appears only once weights are being read, which leaves the terminal to downloads before."""
    from rich import console, progress  # A server without a terminal never needs these.

    columns = ("Loading", progress.BarColumn(), progress.DownloadColumn(binary_units=True))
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
        "Precision: stored as %s, quantization %s, dtype %s%s",
        " and ".join(stored),
        settings.quantization,
        settings.dtype,
        ", KV cache in int8" if settings.kv_cache_dtype is KvPrecision.INT8 else "",
    )
    log.info(
        "Context: a window of %d tokens, and a KV pool of %d",
        loaded.engine.context,
        loaded.program.blocks * BLOCK_SIZE,
    )
