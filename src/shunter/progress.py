"""Shows how far a long job has come: as a bar on a terminal, and otherwise as a line at times."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0
_BAR_SECONDS = 0.1

Advance = Callable[[], None]
"""Counts one more item as done."""


def showing(
    items: str, total: int | None = None, done: int = 0, *, wanted: bool = True
) -> AbstractContextManager[Advance]:
    """`items` names what is counted, as "Prompts" does. It all goes to standard error."""
    if not wanted:
        return nullcontext(lambda: None)
    return (_bar if sys.stderr.isatty() else _lines)(items, total, done)


@contextmanager
def showing_bytes(job: str, total: int, measure: Callable[[], int]) -> Iterator[Advance]:
    """Any thread may say that the job has advanced, and `measure` is then asked at times how far.

    Without a terminal the lines are the log's, since a server's log may have to be JSON.
    """
    with ExitStack() as stack:
        interval, latest = LINE_SECONDS, time.monotonic()
        show: Callable[[int], None] = partial(_log_bytes, job, total)
        if sys.stderr.isatty():
            interval, show = _BAR_SECONDS, stack.enter_context(_byte_bar(job, total, measure()))

        def advance() -> None:
            nonlocal latest
            if time.monotonic() - latest >= interval:
                latest = time.monotonic()
                show(measure())

        yield advance


def in_units(nbytes: int) -> str:
    """In powers of 1,024, as in the flags and the log."""
    if nbytes >= 1 << 30:
        return f"{nbytes / (1 << 30):.1f} GB"
    return f"{nbytes / (1 << 20):.0f} MB" if nbytes >= 1 << 20 else f"{nbytes / 1024:.0f} KB"


def _log_bytes(job: str, total: int, done: int) -> None:
    log.info("%s: %s of %s", job, in_units(done), in_units(total))


@contextmanager
def _byte_bar(job: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    from rich import console, progress

    counts = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    columns = job, progress.BarColumn(), *counts, progress.TimeRemainingColumn()
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def _bar(items: str, total: int | None, done: int) -> Iterator[Advance]:
    from rich import console, progress  # Without a terminal, these are never needed.

    counts = progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    terminal = console.Console(stderr=True)
    with progress.Progress(
        items,
        progress.BarColumn(),
        *counts,
        console=terminal,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


@contextmanager
def _lines(items: str, total: int | None, done: int) -> Iterator[Advance]:
    """A thread writes them, so that they keep coming while one item takes long."""
    ended = threading.Event()

    def advance() -> None:
        nonlocal done
        done += 1

    def write() -> None:
        while not ended.wait(LINE_SECONDS):
            of_total = "" if total is None else f" of {total}"
            print(f"{items}: {done}{of_total}", file=sys.stderr, flush=True)

    threading.Thread(target=write, name="shunter-progress", daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
