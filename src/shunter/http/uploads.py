"""Takes in request bodies, within limits on each one's size and on their memory together."""

import asyncio
import gzip
import io
import mmap
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import ClassVar

import zstandard
from starlette.requests import Request

from shunter.errors import OverloadedError, RequestError
from shunter.http.errors import ApiError

LARGE_BODY_BYTES = 128 << 10
MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 256 << 20
UPLOAD_SECONDS = 300

_INFLATING = ThreadPoolExecutor(2, "shunter-inflating")


class Claim:
    """One client's part of the process's memory for bodies. Used only on the event loop.

    Bytes count as they arrive, not as they are announced, and the start of each claim is free,
    so no number of large or slow uploads keeps an ordinary request out.
    """

    _held: ClassVar[int] = 0

    def __init__(self) -> None:
        self.size = 0

    def resize(self, size: int, *, admitted: bool = False) -> None:
        """Bytes that were `admitted` under another claim are never refused."""
        growth = max(size, LARGE_BODY_BYTES) - max(self.size, LARGE_BODY_BYTES)
        if growth > 0 and not admitted and Claim._held + growth > MAX_HELD_BYTES:
            raise OverloadedError("Too many large requests are in hand. Try again shortly.")
        Claim._held += growth
        self.size = size

    def close(self) -> None:
        self.resize(0)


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
        check_size(self._file.tell() + len(chunk), self._limit)
        self._file.write(chunk)
        return self._file.tell()

    def contents(self) -> bytes:
        size = self._file.tell()
        self._file.seek(0)
        return self._file.read(size)

    def close(self) -> None:
        self._file.close()


async def read_body(request: Request, limit: int, held: ExitStack) -> bytes:
    """The body counts until `held` closes. `limit` applies before and after decompression."""
    claim = held.enter_context(closing(Claim()))
    announced = int(request.headers.get("content-length", 0))
    check_size(announced, limit)
    try:
        with closing(_Buffer(limit, small=0 < announced <= LARGE_BODY_BYTES)) as buffer:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    claim.resize(buffer.append(chunk))
            body = buffer.contents()
    except TimeoutError:
        message = f"The body did not arrive within {UPLOAD_SECONDS} seconds"
        raise ApiError(408, message, code="timeout", headers={"Connection": "close"}) from None
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    loop = asyncio.get_running_loop()
    plain = await loop.run_in_executor(_INFLATING, _decompress, body, encoding, limit)
    claim.resize(len(plain))
    return plain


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
            while chunk := read(LARGE_BODY_BYTES):
                plain.append(chunk)
            return plain.contents()
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise RequestError(f"The body is not valid {encoding}", code="invalid_encoding") from None


def check_size(size: int, limit: int, what: str = "The body") -> None:
    if size > limit:
        message = f"{what} is larger than the limit of {limit >> 20} MiB"
        raise ApiError(413, message, code="request_too_large")
