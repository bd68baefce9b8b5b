"""The lines of a batch's output. They are OpenAI's, with a fingerprint and an error's line."""

from typing import NamedTuple

import msgspec

from shunter.batches.inputs import CustomId, Fault, Request
from shunter.http.encoding import escape_line_breaks

ID_PREFIX = "batch_req_"
_OPENING = b'{"id":"' + ID_PREFIX.encode()


class Response(msgspec.Struct, omit_defaults=True):
    status_code: int
    request_id: str
    body: msgspec.Raw
    shortened: str | None = None
    """What the header `X-Shunter-Shortened` would say."""


class _Error(msgspec.Struct):
    code: str
    message: str
    line: int


class Record(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    response: Response | None
    error: _Error | None
    system_fingerprint: str | None
    """None for a failure, which the next run tries again."""

    def encode(self) -> bytes:
        return escape_line_breaks(msgspec.json.encode(self)) + b"\n"


class Extent(NamedTuple):
    """Where a record lies in the output."""

    start: int
    size: int


def success(request: Request, response: Response, fingerprint: str) -> Record:
    return Record(ID_PREFIX + request.digest, request.custom_id, response, None, fingerprint)


def failure(fault: Fault, response: Response | None) -> Record:
    error = _Error(fault.code, fault.message, fault.line)
    return Record(f"{ID_PREFIX}line_{fault.line}", fault.custom_id, response, error, None)


def fault_in(request: Request, response: Response) -> Fault:
    match msgspec.json.decode(response.body):
        case {"error": {"message": str(message), **details}}:
            code = str(details.get("code") or details.get("type"))
        case _:
            code, message = "invalid_request_error", "The response says what is wrong"
    return Fault(request.line, request.custom_id, code, message)


def decode(line: bytes) -> Record | None:
    """None if Shunter did not write it."""
    try:
        record = msgspec.json.decode(line, type=Record)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return record if record.id.startswith(ID_PREFIX) else None


def is_torn(line: bytes) -> bool:
    """Whether a crash can have left it. A loss of power can leave zeros where data was to come."""
    if line.endswith(b"\n") or not _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return True
    return False
