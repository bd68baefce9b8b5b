"""Request bodies: read within a limit, and worked on away from the event loop."""

import asyncio
import codecs
import gzip
import io
import mmap
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import orjson
import zstandard
from starlette.requests import Request

from shunter.chat.validation import MAX_JSON_DEPTH, nests_too_deeply
from shunter.errors import OverloadedError, RequestError
from shunter.server.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 256 << 20
UPLOAD_SECONDS = 300
MAX_BRACKETS = 1 << 20

Json = dict[str, Any]
T = TypeVar("T")

# Large bodies take turns, which bounds their memory and keeps them out of the small ones' way.
_LARGE_BODY_BYTES = 128 << 10
_SMALL_WORK = ThreadPoolExecutor(2, "shunter-requests")
_LARGE_WORK = ThreadPoolExecutor(1, "shunter-large-requests")
# An image may keep its request waiting for a slow host, or for its turn to be decoded. Every
# dialect gives such a part a type that ends in one of two ways, unless its letters are escaped.
_IMAGE_WORK = ThreadPoolExecutor(8, "shunter-image-requests")
_SIGNS_OF_IMAGES = re.compile(rb'image(_url)?"'), re.compile(rb"\\u00[5-7]")


class _Buffer:
    """Gathers a body of up to `limit` bytes.

    Unless it is known to be small, it gets pages of its own, which go back to the system when it
    closes. On the heap, a burst of abandoned uploads would leave the process larger for good.
    """

    def __init__(self, limit: int, *, small: bool = False) -> None:
        self._limit = limit
        self._file = io.BytesIO() if small else mmap.mmap(-1, limit, mmap.MAP_PRIVATE)

    def append(self, chunk: bytes) -> int:
        """Returns the new size."""
        _check_size(self._file.tell() + len(chunk), self._limit)
        self._file.write(chunk)
        return self._file.tell()

    def contents(self) -> bytes:
        size = self._file.tell()
        self._file.seek(0)
        return self._file.read(size)

    def close(self) -> None:
        self._file.close()


class Intake:
    """Reads bodies, and bounds the memory that they take together. Used only on the event loop.

    Bytes count as they arrive, not as they are announced, and the start of each body is free,
    so no number of large or slow uploads keeps an ordinary request out.
    """

    def __init__(self) -> None:
        self._held = 0

    async def read(self, request: Request, limit: int, held: ExitStack) -> bytes:
        """The body counts until `held` closes. `limit` applies before and after decompression."""
        counted = 0

        def count(size: int) -> None:
            nonlocal counted
            excess = max(0, size - _LARGE_BODY_BYTES)
            if self._held - counted + excess > MAX_HELD_BYTES:
                raise OverloadedError("Too many large requests are in hand. Try again shortly.")
            self._held += excess - counted
            counted = excess

        held.callback(count, 0)
        announced = int(request.headers.get("content-length", 0))
        _check_size(announced, limit)
        try:
            with closing(_Buffer(limit, small=0 < announced <= _LARGE_BODY_BYTES)) as buffer:
                async with asyncio.timeout(UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        count(buffer.append(chunk))
                body = buffer.contents()
        except TimeoutError:
            message = f"The body did not arrive within {UPLOAD_SECONDS} seconds"
            raise ApiError(408, message, code="timeout", headers={"Connection": "close"}) from None
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return body
        loop = asyncio.get_running_loop()
        plain = await loop.run_in_executor(_SMALL_WORK, _decompress, body, encoding, limit)
        count(len(plain))
        return plain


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
    return await work_on(body, lambda: work(parse_json(body)))


async def work_on(body: bytes, work: Callable[[], T]) -> T:
    """Runs work whose cost grows with the body, in a thread kept for bodies of that kind."""
    workers = _LARGE_WORK if len(body) > _LARGE_BODY_BYTES else _SMALL_WORK
    if any(sign.search(body) for sign in _SIGNS_OF_IMAGES):
        workers = _IMAGE_WORK
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(workers, work)


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    read: Callable[[int], bytes]
    if encoding == "gzip":
        read = gzip.GzipFile(fileobj=io.BytesIO(body)).read
    elif encoding == "zstd":
        read = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read
    else:
        raise ApiError(415, "Content-Encoding must be gzip or zstd", code="unknown_encoding")
    try:
        with closing(_Buffer(limit)) as plain:
            while chunk := read(_LARGE_BODY_BYTES):
                plain.append(chunk)
            return plain.contents()
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise RequestError(f"The body is not valid {encoding}", code="invalid_encoding") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is larger than the limit of {limit >> 20} MiB"
        raise ApiError(413, message, code="request_too_large")
