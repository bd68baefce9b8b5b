"""Reads a checkpoint's small text files, whichever system saved them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shunter.errors import LoadError

MAX_DOCUMENT_BYTES = 256 << 20
"""The largest tokenizers in use are a seventh of this."""


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with every line ending in a bare line feed."""
    try:
        with reading(path):
            if path.stat().st_size > MAX_DOCUMENT_BYTES:
                raise LoadError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MB")
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text: see byte {error.start}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(document := _parse(path), dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return document


def read_objects(path: Path) -> list[dict[str, Any]]:
    document = _parse(path)
    if not (isinstance(document, list) and all(isinstance(each, dict) for each in document)):
        raise LoadError(f"{path} does not hold a list of JSON objects")
    return document


def _parse(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `LoadError` about the file that it names, or else about `path`."""
    try:
        yield
    except OSError as error:
        path = Path(error.filename or path)
        if isinstance(error, FileNotFoundError):
            raise LoadError(f"{path} is missing") from None
        raise LoadError(f"cannot read {path}: {error.strerror or error}") from None
