"""A message from standard input."""

import io
import logging
import select
import sys

from shunter.errors import ShunterError

log = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
PATIENCE_SECONDS = 3.0
"""A pipe that a parent left open and will never write to looks the same as a slow command's."""

_WAIT = "-"


def single_message(words: list[str]) -> str | None:
    """Piped input and then the prompt, in Ollama's order. None if somebody is there to type."""
    prompt = " ".join(word for word in words if word != _WAIT)
    if sys.stdin is None:  # It is closed.
        return prompt
    if sys.stdin.isatty() and _WAIT not in words:
        return prompt if words else None
    if prompt and _WAIT not in words and not select.select([0], [], [], PATIENCE_SECONDS)[0]:
        log.warning(
            "Standard input was silent for %.0f s, so the prompt is sent without it. "
            "Add the argument - to wait for it, or < /dev/null not to",
            PATIENCE_SECONDS,
        )
        return prompt
    return "\n\n".join(filter(str.strip, (_read(), prompt)))


def _read() -> str:
    try:
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    except OSError as error:  # `nohup` leaves it open for writing only.
        log.warning("Standard input cannot be read: %s", error.strerror)
        return ""
    if len(data) > MAX_BYTES:
        raise ShunterError(f"standard input is longer than {MAX_BYTES >> 20} MB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ShunterError(f"standard input is not UTF-8 text: see byte {error.start}") from None
    if "\0" in text:
        raise ShunterError("standard input is not UTF-8 text: it has a zero byte")
    return text.rstrip().lstrip("\n")
