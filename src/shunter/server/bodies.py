"""Request bodies: read within a limit, and worked on away from the event loop."""

import asyncio
import codecs
import gzip
import io
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson
import zstandard
from starlette.requests import Request

from shunter.chat.validation import MAX_JSON_DEPTH, nests_too_deeply
from shunter.errors import RequestError
from shunter.server.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_BRACKETS = 1 << 20

Json = dict[str, Any]
T = TypeVar("T")

# Large bodies take turns, which bounds their memory and keeps them out of the small ones' way.
_LARGE_BODY_BYTES = 128 << 10
_SMALL_WORK = ThreadPoolExecutor(2, "shunter-requests")
_LARGE_WORK = ThreadPoolExecutor(1, "shunter-large-requests")


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    """The limit applies both as it is sent and once it is decompressed."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), limit)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_SMALL_WORK, _decompress, body, encoding, limit)


def parse_json(body: bytes) -> Json:
    # Parsing holds the GIL, and building millions of containers would stall every stream.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"The body has more than {MAX_BRACKETS} opening brackets")
    try:
        parsed = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"The body is not valid JSON: {error.msg}", code="invalid_json"
        ) from None
    if not isinstance(parsed, dict):
        raise RequestError("The body must be a JSON object", code="invalid_json")
    if nests_too_deeply(parsed):
        raise RequestError(f"The body nests more than {MAX_JSON_DEPTH} deep", code="invalid_json")
    return parsed


async def digest(body: bytes, work: Callable[[Json], T]) -> T:
    """Parses a body and hands it to `work`, both in another thread."""
    workers = _LARGE_WORK if len(body) > _LARGE_BODY_BYTES else _SMALL_WORK
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(workers, lambda: work(parse_json(body)))


def _decompress(body: bytearray, encoding: str, limit: int) -> bytes:
    try:
        if encoding == "gzip":
            plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        elif encoding == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
            plain = reader.read(limit + 1)
        else:
            raise ApiError(415, "Content-Encoding must be gzip or zstd", code="unknown_encoding")
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise RequestError(f"The body is not valid {encoding}", code="invalid_encoding") from None
    _check_size(len(plain), limit)
    return plain


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is larger than the limit of {limit >> 20} MiB"
        raise ApiError(413, message, code="request_too_large")
