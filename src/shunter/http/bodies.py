"""Parses request bodies, and works on them, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import orjson

from shunter.errors import RequestError
from shunter.http.uploads import LARGE_BODY_BYTES, MAX_BODY_BYTES, check_size
from shunter.validation import MAX_JSON_DEPTH, Json, nests_too_deeply

MAX_BRACKETS = 1 << 20

T = TypeVar("T")


class Workers:
    """Large bodies take turns, which bounds their memory and keeps them out of small ones' way."""

    def __init__(self, name: str) -> None:
        self._small = ThreadPoolExecutor(2, f"shunter-{name}")
        self._large = ThreadPoolExecutor(1, f"shunter-large-{name}")

    async def run(self, body: bytes, work: Callable[[], T]) -> T:
        """If the caller is cancelled, work that has not begun never does."""
        threads = self._large if len(body) > LARGE_BODY_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, work)


WORKERS = Workers("requests")


async def with_json(body: bytes, work: Callable[[Json], T]) -> T:
    """Parses a body and hands it to `work`, both in another thread."""
    return await WORKERS.run(body, lambda: work(parse_json(body)))


def parse_json(body: bytes) -> Json:
    # Parsing holds the GIL, and building millions of containers would stall every stream.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"The body has more than {MAX_BRACKETS} opening brackets")
    if len(body) > MAX_BODY_BYTES:
        check_size_without_images(2 * body.count(b","))  # A value and its comma.
    try:
        parsed = orjson.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise RequestError("The body must be a JSON object", code="invalid_json")
    if nests_too_deeply(parsed):
        raise RequestError(f"The body nests more than {MAX_JSON_DEPTH} deep", code="invalid_json")
    return parsed


def check_size_without_images(size: int) -> None:
    check_size(size, MAX_BODY_BYTES, "Apart from its images, the body")
