"""JSON as decision models read it: strictly on the way in, canonically into the prompt."""

import json
import math
from typing import Any

from shunter.errors import RequestError
from shunter.validation import nests_too_deeply

MAX_DEPTH = 100

_INVALID = "request body must contain valid JSON and UTF-8 text"
_TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} deep"


class DocumentError(RequestError):
    """JSON that cannot be taken as it is."""


def parse_document(body: bytes) -> dict[str, Any]:
    try:
        document = parse_json(body.decode("utf-8-sig"))
    except ValueError:
        raise DocumentError(_INVALID) from None
    if not isinstance(document, dict):
        raise DocumentError("request must be a JSON object")
    return document


def parse_json(text: str) -> object:
    """Raises `ValueError` if it is not JSON at all, else `DocumentError` if it is unusable."""
    unbounded: list[str] = []
    repeated: list[str] = []

    def number(token: str) -> float:
        if not math.isfinite(value := float(token)):
            unbounded.append(token)
        return value

    def entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                repeated.append(key)
            found[key] = value
        return found

    try:
        value = json.loads(
            text, object_pairs_hook=entries, parse_float=number, parse_constant=number
        )
    except RecursionError:
        raise DocumentError(_TOO_DEEP) from None
    if unbounded:
        raise DocumentError(f"non-finite JSON number {unbounded[0]} is not supported")
    if nests_too_deeply(value, MAX_DEPTH):
        raise DocumentError(_TOO_DEEP)
    try:
        json.dumps([value, repeated], ensure_ascii=False).encode()
    except UnicodeEncodeError:  # An escape spelled a lone surrogate.
        raise DocumentError(_INVALID) from None
    if repeated:  # All but the last of its values would go unread.
        raise DocumentError(f"duplicate JSON key '{repeated[0]}'")
    return value


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()
