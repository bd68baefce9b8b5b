"""Reads a batch's input, in which each line is a request or a fault of its own."""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import msgspec
import orjson

from shunter.errors import ShunterError
from shunter.http.bodies import parse_json
from shunter.protocols import MAX_CHAT_BYTES, PROMPT_FIELDS
from shunter.validation import Json

MAX_LINE_LENGTH = MAX_CHAT_BYTES
_SORTED_BYTES = 64 << 10
"""Prompts that agree for so long are neighbours in any case."""
_OPENING_FAULTS = 100
"""A file that opens with so many is of another kind."""
_INVALID = "invalid_request_error"

CustomId = Annotated[str, msgspec.Meta(min_length=1)] | int


class Request(NamedTuple):
    line: int
    custom_id: CustomId
    digest: str
    """Of all that it asks, apart from white space and escapes."""
    model: str
    url: str
    body: bytes
    prefix: bytes
    """Sorted by this, the requests that share a prefix are neighbours."""


class Fault(NamedTuple):
    line: int
    custom_id: CustomId | None
    code: str
    message: str


class _Named(msgspec.Struct):
    custom_id: CustomId


class _Call(msgspec.Struct):
    url: str
    body: msgspec.Raw
    method: str = "POST"


def read_requests(path: Path) -> Iterator[Request | Fault]:
    """A file that is no batch raises `ShunterError` before anything is yielded."""
    items = (_read(number, line) for number, line in _lines(path))
    faults: list[Fault] = []
    for item in items:
        if isinstance(item, Request):
            yield from faults
            yield item
            yield from items
            return
        faults.append(item)
        if len(faults) == _OPENING_FAULTS:
            break
    cause = f"Line {faults[0].line}: {faults[0].message}" if faults else "It is empty"
    raise ShunterError(
        f"{path} is not a batch. {cause}. Each line must be one JSON object, such as "
        '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Once"}}'
    )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. One that is too long comes with only its start."""
    try:
        with path.open("rb") as file:
            # A byte that does not decode must fail only its own line.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
            for number, line in enumerate(iter(lambda: _next_line(text), ""), 1):
                # Files that are joined keep their byte-order marks.
                if len(line) > MAX_LINE_LENGTH or (line := line.lstrip("\ufeff").rstrip()):
                    yield number, line
    except (OSError, UnicodeError) as error:
        raise ShunterError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _next_line(text: TextIO) -> str:
    line = rest = text.readline(MAX_LINE_LENGTH + 1)
    while rest and not rest.endswith("\n"):
        rest = text.readline(1 << 20)
    return line


def _read(number: int, line: str) -> Request | Fault:
    if len(line) > MAX_LINE_LENGTH:
        message = f"It is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB"
        return Fault(number, None, "request_too_large", message)
    custom_id = None
    try:
        data = line.encode(errors="surrogateescape")
        custom_id = msgspec.json.decode(data, type=_Named).custom_id
        call = msgspec.json.decode(data.decode(), type=_Call)
    except UnicodeError:
        return Fault(number, custom_id, "invalid_encoding", "It is not valid UTF-8")
    except msgspec.ValidationError as error:
        return Fault(number, custom_id, _INVALID, str(error))
    except (msgspec.DecodeError, RecursionError):
        return Fault(number, custom_id, "invalid_json", f"It is not JSON: {_syntax_error(data)}")

    if call.method.upper() != "POST":
        return Fault(number, custom_id, _INVALID, "The method must be POST")
    body = bytes(call.body)
    fields: Json = {}
    with suppress(ShunterError):  # The route will say what is wrong with it.
        fields = parse_json(body)
    if fields.get("stream"):
        return Fault(number, custom_id, _INVALID, "A batch cannot stream: remove `stream`")
    model = name if isinstance(name := fields.get("model"), str) else ""
    asked = msgspec.json.encode([custom_id, call.url, fields or call.body])
    digest = hashlib.sha256(asked).hexdigest()[:32]
    prompt = [model, *(fields[name] for name in PROMPT_FIELDS if name in fields)]
    prefix = orjson.dumps(prompt, option=orjson.OPT_SORT_KEYS)[:_SORTED_BYTES]
    return Request(number, custom_id, digest, model, call.url, body, prefix)


def _syntax_error(data: bytes) -> str:
    """msgspec keeps a body's bytes as they are, but calls half a surrogate pair a truncation."""
    try:
        orjson.loads(data.decode(errors="replace"))
    except orjson.JSONDecodeError as error:
        return f"{error.msg}, at column {error.colno}"
    return "it nests too deeply"
