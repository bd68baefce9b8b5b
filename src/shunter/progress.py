"""Shows how far a long job has come: as a bar on a terminal, and otherwise as a line at times."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

LINE_SECONDS = 10.0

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
