"""Writes an answer to standard output, and everything else to standard error."""

import os
import re
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer
from rich.console import Console

from shunter.cli.terminal.markdown import MarkdownWriter
from shunter.cli.terminal.partners import Part

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""With these, a model could move the cursor or send the terminal commands."""


def printable(text: str) -> str:
    """Also for a pipe, which often ends on a terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def tell(message: str, colour: str = "yellow") -> None:
    typer.secho(printable(message), fg=colour, err=True)


class Display:
    """One answer. Closing it ends its last line."""

    def __init__(self, markdown: bool) -> None:
        console = Console()
        renders = markdown and sys.stdout.isatty() and not console.is_dumb_terminal
        self._markdown = MarkdownWriter(console) if renders else None
        self._open: Part | None = None
        self._notices: list[str] = []

    def add(self, part: Part, text: str) -> None:
        if not (text := printable(text)):
            return
        if part is Part.NOTICE:
            self._notices.append(text)
            if not self._open:  # Otherwise it waits, so as not to break into a line.
                self.close()
            return
        if self._open and part is not self._open:
            self._end_part()
            typer.echo(err=True)
        self._open = part
        if part is Part.REASONING:
            typer.secho(text, nl=False, dim=True, err=True)
        elif self._markdown:
            self._markdown.write(text)
        else:
            typer.echo(text, nl=False)

    def close(self) -> None:
        self._end_part()
        while self._notices:
            tell(self._notices.pop(0))

    def _end_part(self) -> None:
        part, self._open = self._open, None
        if part is Part.TEXT and self._markdown:
            self._markdown.close()
        elif part:
            typer.echo(err=part is Part.REASONING)


@contextmanager
def without_echo() -> Iterator[None]:
    """Keys that are typed during an answer would move the cursor. They wait for the next prompt."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() and _in_foreground()):
        yield
        return
    usual = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(
        sys.stdin, termios.TCSANOW, [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]]
    )
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has been closed.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _in_foreground() -> bool:
    """A background job would be stopped for changing its terminal's modes."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False
