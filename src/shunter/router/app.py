"""The router's routes, behind the same guards as an engine's."""

import asyncio
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import aiohttp
import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response
from starlette.routing import Router as Lifespan
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter.chat.dialects import DIALECTS
from shunter.router.backend import Backend
from shunter.router.fleet import Fleet
from shunter.router.parcel import Parcel, forwarded_headers, pack
from shunter.router.pool import Pool
from shunter.router.readers import CHAT, COMPLETION, LocalReader, Reader, RemoteReader
from shunter.router.reading import BYTES_PER_TOKEN, Reading, read_text
from shunter.router.relay import Relay
from shunter.router.settings import Logic
from shunter.router.tunnel import tunnel
from shunter.server.app import create_app
from shunter.server.bodies import Json, digest
from shunter.server.errors import ApiError
from shunter.server.intake import MAX_BODY_BYTES, MAX_CHAT_BYTES
from shunter.server.replies import json_reply
from shunter.server.routing import Call, Reply, Route, Router
from shunter.server.settings import ServerSettings

_PROMPTED = (CHAT, COMPLETION, *DIALECTS)
_OTHER_WORK = ("/v1/batch", "/v1/systemone", "/v1/embeddings", "/v1/rerank", "/v1/score")
_TOKENISING_CHATS = ("/tokenize", "/v1/tokenize", "/v1/messages/count_tokens", f"{CHAT}/render")
_LIGHT = (*_TOKENISING_CHATS, "/detokenize", f"{COMPLETION}/render")
_WITH_IMAGES = (CHAT, *DIALECTS, *_TOKENISING_CHATS)

router = Router[Fleet]()


def create_router_app(fleet: Fleet, settings: ServerSettings) -> ASGIApp:
    """The fleet runs for the application's lifespan."""
    lifespan = Lifespan(lifespan=lambda _: fleet.running())
    routes = create_app(fleet, [router], settings)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (lifespan if scope["type"] == "lifespan" else routes)(scope, receive, send)

    return app


async def forward(fleet: Fleet, call: Call) -> Reply:
    """Answered by one of the model's back ends, which `X-Shunter-Route` names."""
    began, logic = time.monotonic(), fleet.layout.routing.logic
    # Only images may make a body larger, which is for the engine to judge.
    tokenises = logic.reads_tokens and len(call.body) <= MAX_BODY_BYTES

    def prepare(body: Json) -> tuple[Pool, Parcel, Reading]:
        pool = fleet.pool(body.get("model"))
        parcel = pack(call, body, pool.model, fleet.settings.backend_api_key)
        return pool, parcel, _read_here(parcel, pool.reader if tokenises else None, logic)

    pool, parcel, reading = await digest(call.body, prepare)
    if tokenises and isinstance(pool.reader, RemoteReader):
        reading = await pool.reader.ask(parcel) or reading
    fleet.metrics.reading_seconds.observe(time.monotonic() - began)
    relay = Relay(fleet, pool, parcel, reading)
    call.held.callback(lambda: call.notes.update(route=relay.route))
    return relay


router.routes += [
    Route(
        "POST",
        path,
        forward,
        body=Json,
        reply=Json,
        works=path not in _LIGHT,
        body_limit=MAX_CHAT_BYTES if path in _WITH_IMAGES else MAX_BODY_BYTES,
    )
    for path in (*_PROMPTED, *_OTHER_WORK, *_LIGHT)
]
router.sockets["/v1/ws/completions"] = tunnel


@router.post("/v1/cancel/{id}", reply=Json)
async def cancel(fleet: Fleet, call: Call) -> Reply:
    """Stops the reply that has this id, on whichever back end it is running."""
    known = call.connection.path_params["id"]
    current = next((each.ids[known] for each in fleet.replays if known in each.ids), known)
    await _tell_all(fleet, call, f"/v1/cancel/{quote(current, safe='')}")
    return {"status": "ok", "cancelled": known}


@router.post("/v1/cache/purge", reply=Json)
async def purge_cache(fleet: Fleet, call: Call) -> Reply:
    """Empties the prefix cache of every back end that has this route."""
    answers = await _tell_all(fleet, call, call.route)
    for backend in answers:
        backend.cache.clear()
    return {
        "status": "ok",
        "purged_blocks": sum(a.get("purged_blocks", 0) for a in answers.values()),
    }


@router.get("/v1/models", reply=Json)
async def list_models(fleet: Fleet, call: Call) -> Reply:
    """The models of all back ends, and their aliases."""
    return {"object": "list", "data": list(fleet.models().values())}


@router.get("/v1/models/{id:path}", reply=Json)
async def describe_model(fleet: Fleet, call: Call) -> Reply:
    """One entry of the list."""
    name = call.connection.path_params["id"]
    fleet.pool(name)
    return fleet.models()[name]


@router.get("/engines", reply=list[Json])
async def list_engines(fleet: Fleet, call: Call) -> Reply:
    """Every back end, whether it is up or not."""
    return [watcher.status() for watcher in fleet.watchers.values()]


@router.get("/health", reply=Json, public=True, failures={503: Json})
async def health(fleet: Fleet, call: Call) -> Reply:
    """503 with no back end up. Degraded if one is down or mismatched, or the config is wrong."""
    backends = [watcher.status() for watcher in fleet.watchers.values()]
    healthy = sum(each["healthy"] for each in backends)
    mismatched = sum(each["tokenizer"] == "mismatch" for each in backends)
    differing = sum(each["fingerprint_mismatch"] for each in backends)
    degraded = healthy < len(backends) or mismatched or differing or fleet.problem
    report: Json = {
        "status": "unavailable" if not healthy else "degraded" if degraded else "ok",
        "healthy_backends": healthy,
        "tokenizer_mismatches": mismatched,
        "fingerprint_mismatches": differing,
    }
    # Addresses are for those who hold the key.
    with suppress(ApiError):
        call.gate.authenticate(call.caller)
        report |= {"discovery_problem": fleet.problem, "backends": backends}
    return json_reply(report, 200 if healthy else 503)


@router.get("/metrics", reply="text/plain")
async def metrics(fleet: Fleet, call: Call) -> Reply:
    """The router's own Prometheus series."""
    series = fleet.metrics
    for status in (watcher.status() for watcher in fleet.watchers.values()):
        series.healthy.labels(status["url"]).set(status["healthy"])
        series.load.labels(status["url"]).set(status["requests"])
        series.blocks.labels(status["url"]).set(status["indexed_blocks"])
        series.mismatch.labels(status["url"]).set(status["tokenizer"] == "mismatch")
        series.fingerprint_mismatch.labels(status["url"]).set(status["fingerprint_mismatch"])
    text = await asyncio.to_thread(generate_latest, series.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/version", reply=Json)
async def show_version(fleet: Fleet, call: Call) -> Reply:
    """Shunter's version."""
    return {"version": version("shunter")}


def _read_here(parcel: Parcel, reader: Reader | None, logic: Logic) -> Reading:
    """As much as the policy needs, and can be had without asking an engine."""
    if parcel.path in _LIGHT:
        return Reading(0)
    if parcel.path not in _PROMPTED or logic in (Logic.ROUNDROBIN, Logic.SESSION):
        return Reading(len(parcel.payload) // BYTES_PER_TOKEN)
    reading = reader.read(parcel) if isinstance(reader, LocalReader) else None
    return reading or read_text(parcel)


async def _tell_all(fleet: Fleet, call: Call, path: str) -> dict[Backend, dict[str, Any]]:
    """The answers of those that obeyed."""
    headers = forwarded_headers(call, fleet.settings.backend_api_key)
    timeout = aiohttp.ClientTimeout(fleet.settings.health_timeout)
    answers = {}

    async def tell(backend: Backend) -> None:
        with suppress(aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError):
            async with fleet.http.post(
                backend.url + path,
                headers=backend.addressed(headers),
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status == 200:
                    answers[backend] = orjson.loads(await response.read())

    await asyncio.gather(*(tell(each) for pool in fleet.pools.values() for each in pool.backends))
    return answers
