"""Messages as somebody types or pastes them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from shunter.errors import ShunterError

QUOTES = '"""'
_COMMAND = re.compile(r"/(\?|[A-Za-z]+)(?:[ \t].*)?")


def command_in(typed: str) -> str | None:
    """A path is none: it has a second slash or a dot, or it exists, as `/tmp` does."""
    match = _COMMAND.fullmatch(typed.strip())
    return f"/{match[1].lower()}" if match and not os.path.exists(f"/{match[1]}") else None  # noqa: PTH110


def unquoted(typed: str) -> str:
    text = typed.strip()
    if text.startswith(QUOTES) and text[3:].endswith(QUOTES) and text.count(QUOTES) % 2 == 0:
        typed = text[3:-3]
    return typed.rstrip().lstrip("\n")


def open_history(path: Path | None) -> History:
    if path is None:
        return InMemoryHistory()
    try:
        path = path.expanduser()
        path.touch(0o600)
        if not path.is_file():
            raise ShunterError(f"--history-file: {path} is not a file")
        path.chmod(0o600)
    except (OSError, RuntimeError) as error:
        raise ShunterError(f"--history-file: cannot write {path}: {error}") from None
    return FileHistory(path)


@contextmanager
def keyboard(history: History) -> Iterator["PromptSession[str]"]:
    """It draws on standard error if that leaves only answers to a pipe."""
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    with create_app_session(output=output):
        yield PromptSession(
            "> ",
            history=history,
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_bindings(),
            enable_suspend=True,
        )


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def _(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        is_open = text.lstrip().startswith(QUOTES) and text.count(QUOTES) % 2
        # Not every terminal marks a paste, but only in one does more arrive along with the Enter.
        waiting = (press.key for press in event.key_processor.input_queue)
        pasted = any(
            len(key) == 1 or key in (Keys.ControlM, Keys.ControlJ, Keys.Tab) for key in waiting
        )
        if is_open or (pasted and text and not command_in(text)):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("tab")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return bindings
