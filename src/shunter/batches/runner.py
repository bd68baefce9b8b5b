"""Posts a batch's requests to the server's own application, in this process.

So a line gets exactly the server's answer on any route, and nothing here knows the routes.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
import uvloop
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from shunter.batches.batch import Batch
from shunter.batches.inputs import Request
from shunter.batches.records import Response
from shunter.errors import EngineError, RequestError, ShunterError
from shunter.http.settings import ServerSettings
from shunter.progress import showing
from shunter.server.app import create_server
from shunter.server.service import Service

log = logging.getLogger(__name__)

_MAX_BYTES_IN_HAND = 64 << 20
"""Of bodies, unless there is only one."""
_RETRY_SECONDS = 0.05


def run(batch: Batch, service: Service) -> None:
    """Ctrl-C gives up the requests in hand, and raises `KeyboardInterrupt`."""

    def fingerprint_of(model: str) -> str:
        with suppress(RequestError):
            return service.served.adapted(service.adapters.find(model or None)).fingerprint
        return ""

    def settle(request: Request, response: Response) -> None:
        if response.status_code != 200 and service.engine.failure:
            raise EngineError(service.engine.failure)
        batch.settle(request, response, fingerprint_of(request.model))
        advance()

    batch.check_model(fingerprint_of)
    app, tally = create_server(service, ServerSettings()), batch.tally
    try:
        with showing("Requests", tally.lines, tally.answered + tally.failed) as advance:
            uvloop.run(_post_all(app, batch.pending(), service.engine.full_load, settle))
        batch.finish()
    except (KeyboardInterrupt, ShunterError):
        kept = tally.answered, tally.lines
        log.info("Stopped with %d of %d lines answered. The same command resumes", *kept)
        raise


async def _post_all(
    app: ASGIApp,
    requests: Iterable[Request],
    most: int,
    settle: Callable[[Request, Response], None],
) -> None:
    """Keeps `most` requests in hand."""
    in_hand: dict[asyncio.Task[Response], Request] = {}
    finished: asyncio.Queue[asyncio.Task[Response]] = asyncio.Queue()
    retrying = asyncio.Lock()

    async def post(request: Request) -> Response:
        response = await _post(app, request)
        if response.status_code == 503:
            async with retrying:  # Each try reads the body again, so only one request tries.
                while (response := await _post(app, request)).status_code == 503:
                    await asyncio.sleep(_RETRY_SECONDS)
        return response

    async def settle_one() -> None:
        task = await finished.get()
        settle(in_hand.pop(task), task.result())

    def has_room_for(request: Request) -> bool:
        size = sum(len(each.body) for each in (request, *in_hand.values()))
        return len(in_hand) < most and size <= _MAX_BYTES_IN_HAND

    for request in requests:
        while in_hand and not has_room_for(request):
            await settle_one()
        task = asyncio.create_task(post(request))
        task.add_done_callback(finished.put_nowait)
        in_hand[task] = request
    while in_hand:
        await settle_one()


async def _post(app: ASGIApp, request: Request) -> Response:
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": request.body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    given = {"content-type": "application/json", "content-length": str(len(request.body))}
    scope = {
        "type": "http",
        "method": "POST",
        "path": request.url,
        "query_string": b"",
        "headers": Headers(given).raw,
    }
    await app(scope, received.get, send)
    start, *pieces = sent
    headers, body = Headers(raw=start["headers"]), b"".join(piece["body"] for piece in pieces)
    shortened = headers.get("x-shunter-shortened")
    return Response(start["status"], headers["x-request-id"], msgspec.Raw(body), shortened)
