"""Parses request bodies, and works on them, away from the event loop."""

import asyncio
import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

from shunter.chat.validation import MAX_JSON_DEPTH, nests_too_deeply
from shunter.errors import RequestError
from shunter.server.intake import LARGE_BODY_BYTES, MAX_BODY_BYTES, check_size

MAX_BRACKETS = 1 << 20

Json = dict[str, Any]
T = TypeVar("T")

# Large bodies take turns, which bounds their memory and keeps them out of the small ones' way.
_SMALL_WORK = ThreadPoolExecutor(2, "shunter-requests")
_LARGE_WORK = ThreadPoolExecutor(1, "shunter-large-requests")


def parse_json(body: bytes) -> Json:
    # Parsing holds the GIL, and building millions of containers would stall every stream.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"The body has more than {MAX_BRACKETS} opening brackets")
    if len(body) > MAX_BODY_BYTES:
        check_size_without_images(2 * body.count(b","))  # A value and its comma.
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


def check_size_without_images(size: int) -> None:
    check_size(size, MAX_BODY_BYTES, "Apart from its images, the body")


async def digest(body: bytes, work: Callable[[Json], T]) -> T:
    """Parses a body and hands it to `work`, both in another thread."""
    return await work_on(body, lambda: work(parse_json(body)))


async def work_on(body: bytes, work: Callable[[], T]) -> T:
    """Runs work whose cost grows with the body, in a thread kept for bodies of that size."""
    workers = _LARGE_WORK if len(body) > LARGE_BODY_BYTES else _SMALL_WORK
    return await asyncio.get_running_loop().run_in_executor(workers, work)
