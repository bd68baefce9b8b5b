"""`shunter run`."""

import inspect
from typing import Any

from shunter.cli.commands import chat
from shunter.cli.flags import declare


def command(**flags: Any) -> None:
    """The same as `chat`, under Ollama's name."""
    chat.command(**flags)


declare(command, inspect.signature(chat.command).parameters.values())
