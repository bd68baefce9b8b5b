"""The router's routes, behind the same guards as an engine's."""

import asyncio
import time
from collections import ChainMap
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import quote

import aiohttp
import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response
from starlette.routing import Router as Lifespan
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter.chat.dialects import DIALECTS
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.relay.response import Relay
from shunter.router.relay.websocket import relay_websocket
from shunter.router.request import UpstreamRequest, forwarded_headers, upstream_request
from shunter.router.routing.backend import Backend
from shunter.router.routing.hashers import CHAT, COMPLETION, LocalHasher, PromptHasher, RemoteHasher
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import BYTES_PER_TOKEN, HashedPrompt, hash_text
from shunter.router.settings import Logic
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

router = Router[BackendRegistry]()


def create_router_app(registry: BackendRegistry, settings: ServerSettings) -> ASGIApp:
    """The registry runs for the application's lifespan."""
    lifespan = Lifespan(lifespan=lambda _: registry.running())
    routes = create_app(registry, [router], settings)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (lifespan if scope["type"] == "lifespan" else routes)(scope, receive, send)

    return app


async def forward(registry: BackendRegistry, call: Call) -> Reply:
    """Answered by one of the model's back ends, which `X-Shunter-Route` names."""
    began, logic = time.monotonic(), registry.config.routing.logic
    # Only images may make a body larger, which is for the engine to judge.
    tokenises = logic.reads_tokens and len(call.body) <= MAX_BODY_BYTES

    def prepare(body: Json) -> tuple[BackendPool, UpstreamRequest, HashedPrompt]:
        pool = registry.pool(body.get("model"))
        request = upstream_request(call, body, pool.model, registry.settings.backend_api_key)
        return pool, request, _hash_locally(request, pool.hasher if tokenises else None, logic)

    pool, request, prompt = await digest(call.body, prepare)
    if tokenises and isinstance(pool.hasher, RemoteHasher):
        prompt = await pool.hasher.hash(request) or prompt
    registry.metrics.hashing_seconds.observe(time.monotonic() - began)
    relay = Relay(registry, pool, request, prompt)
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
router.sockets["/v1/ws/completions"] = relay_websocket


@router.post("/v1/cancel/{id}", reply=Json)
async def cancel(registry: BackendRegistry, call: Call) -> Reply:
    """Stops the reply that has this id, on whichever back end it is running."""
    known = call.connection.path_params["id"]
    current = ChainMap(*registry.replayed_ids.values()).get(known, known)
    await _tell_all(registry, call, f"/v1/cancel/{quote(current, safe='')}")
    return {"status": "ok", "cancelled": known}


@router.post("/v1/cache/purge", reply=Json)
async def purge_cache(registry: BackendRegistry, call: Call) -> Reply:
    """Empties the prefix cache of every back end that has this route."""
    answers = await _tell_all(registry, call, call.route)
    for backend in answers:
        backend.cache.clear()
    purged = sum(answer.get("purged_blocks", 0) for answer in answers.values())
    return {"status": "ok", "purged_blocks": purged}


@router.get("/v1/models", reply=Json)
async def list_models(registry: BackendRegistry, call: Call) -> Reply:
    """The models of all back ends, and their aliases."""
    return {"object": "list", "data": list(registry.models().values())}


@router.get("/v1/models/{id:path}", reply=Json)
async def describe_model(registry: BackendRegistry, call: Call) -> Reply:
    """One entry of the list."""
    name = call.connection.path_params["id"]
    registry.pool(name)
    return registry.models()[name]


@router.get("/engines", reply=list[Json])
async def list_engines(registry: BackendRegistry, call: Call) -> Reply:
    """Every back end, whether it is up or not."""
    return registry.statuses()


@router.get("/health", reply=Json, public=True, failures={503: Json})
async def health(registry: BackendRegistry, call: Call) -> Reply:
    """503 with no back end up. Degraded if one is down or mismatched, or the config is wrong."""
    backends = registry.statuses()
    healthy = sum(each["healthy"] for each in backends)
    mismatched = sum(each["tokenizer"] == "mismatch" for each in backends)
    differing = sum(each["fingerprint_mismatch"] for each in backends)
    degraded = healthy < len(backends) or mismatched or differing or registry.problem
    report: Json = {
        "status": "unavailable" if not healthy else "degraded" if degraded else "ok",
        "healthy_backends": healthy,
        "tokenizer_mismatches": mismatched,
        "fingerprint_mismatches": differing,
    }
    # Addresses are for those who hold the key.
    with suppress(ApiError):
        call.gate.authenticate(call.caller)
        report |= {"discovery_problem": registry.problem, "backends": backends}
    return json_reply(report, 200 if healthy else 503)


@router.get("/metrics", reply="text/plain")
async def metrics(registry: BackendRegistry, call: Call) -> Reply:
    """The router's own Prometheus series."""
    registry.metrics.observe(registry.statuses())
    text = await asyncio.to_thread(generate_latest, registry.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/version", reply=Json)
async def show_version(registry: BackendRegistry, call: Call) -> Reply:
    """Shunter's version."""
    return {"version": version("shunter")}


def _hash_locally(
    request: UpstreamRequest, hasher: PromptHasher | None, logic: Logic
) -> HashedPrompt:
    """As much as the policy needs, and can be had without asking an engine."""
    if request.path in _LIGHT:
        return HashedPrompt(0)
    if request.path not in _PROMPTED or logic in (Logic.ROUNDROBIN, Logic.SESSION):
        return HashedPrompt(len(request.payload) // BYTES_PER_TOKEN)
    prompt = hasher.hash(request) if isinstance(hasher, LocalHasher) else None
    return prompt or hash_text(request)


async def _tell_all(registry: BackendRegistry, call: Call, path: str) -> dict[Backend, Json]:
    """The answers of those that obeyed."""
    headers = forwarded_headers(call, registry.settings.backend_api_key)
    timeout = aiohttp.ClientTimeout(registry.settings.health_timeout)
    answers = {}

    async def tell(backend: Backend) -> None:
        with suppress(aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError):
            async with registry.http.post(
                backend.url + path,
                headers=backend.addressed(headers),
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status == 200:
                    answers[backend] = orjson.loads(await response.read())

    backends = [backend for pool in registry.pools.values() for backend in pool.backends]
    await asyncio.gather(*map(tell, backends))
    return answers
