"""Parses request bodies, and works on them, away from the event loop."""

import asyncio
import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

from shunter.chat.inputs import MAX_PROMPTS
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.chat.validation import MAX_JSON_DEPTH, nests_too_deeply
from shunter.errors import RequestError
from shunter.server.intake import LARGE_BODY_BYTES, MAX_BODY_BYTES, check_size

MAX_BRACKETS = 1 << 20

Json = dict[str, Any]
T = TypeVar("T")

GRAMMAR_FIELDS = frozenset(
    ("response_format", "structured_outputs", "json_schema", "grammar"),
) | {f"guided_{name}" for name in ("json", "regex", "choice", "grammar")}
"""Those of `ShapeOptions`, which the router must not import."""

# Large bodies take turns, which bounds their memory and keeps them out of the small ones' way.
# A grammar can take seconds however small its body is, so those have threads of their own too.
_WORKERS = {
    (False, False): ThreadPoolExecutor(2, "shunter-requests"),
    (True, False): ThreadPoolExecutor(1, "shunter-large-requests"),
    (False, True): ThreadPoolExecutor(2, "shunter-grammars"),
    (True, True): ThreadPoolExecutor(1, "shunter-large-grammars"),
}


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

    def begin() -> list[T]:
        parsed = parse_json(body)
        return [] if _has_shape(parsed) else [work(parsed)]

    if finished := await work_on(body, begin):
        return finished[0]
    # It is parsed again, because it would take far more memory to wait in that state.
    return await work_on(body, lambda: work(parse_json(body)), grammar=True)


async def work_on(body: bytes, work: Callable[[], T], *, grammar: bool = False) -> T:
    """Runs work whose cost grows with the body, in a thread kept for bodies of that kind.

    If the caller is cancelled, work that has not begun never does, and work on a grammar stops.
    """
    workers, allowance = _WORKERS[len(body) > LARGE_BODY_BYTES, grammar], Allowance()

    def run() -> T:
        outer = request_allowance.set(allowance)
        try:
            return work()
        finally:
            request_allowance.reset(outer)

    try:
        return await asyncio.get_running_loop().run_in_executor(workers, run)
    finally:
        allowance.abandoned = True


def _has_shape(body: Json) -> bool:
    batch = body.get("requests")
    requests = [body, *batch[:MAX_PROMPTS]] if isinstance(batch, list) else [body]
    return any(
        request.get(name) not in (None, "", {"type": "text"})
        for request in requests
        if isinstance(request, dict)
        for name in GRAMMAR_FIELDS
    )
