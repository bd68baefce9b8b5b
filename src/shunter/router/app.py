"""The router's routes, behind the same guards as an engine's."""

import asyncio
import time
from collections import ChainMap
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import quote

import aiohttp
import orjson
from fastapi import APIRouter, Depends, Response, WebSocket
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp

from shunter.http.app import create_app, document_router
from shunter.http.bodies import with_json
from shunter.http.calls import KEYED, Call, CurrentCall, body
from shunter.http.errors import ApiError
from shunter.http.openapi import describe
from shunter.http.responses import JsonResponse
from shunter.http.settings import ServerSettings
from shunter.http.uploads import MAX_BODY_BYTES
from shunter.protocols import AGENT_REQUESTS, ENVELOPES, MAX_CHAT_BYTES, RERANK_PATHS
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.relay.response import Relay
from shunter.router.relay.websocket import relay_websocket
from shunter.router.request import UpstreamRequest, forwarded_headers, upstream_request
from shunter.router.routing.backend import Backend
from shunter.router.routing.hashers import (
    CHAT,
    COMPLETION,
    INFILL,
    LocalHasher,
    PromptHasher,
    RemoteHasher,
)
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import BYTES_PER_TOKEN, HashedPrompt, hash_text
from shunter.router.settings import Logic
from shunter.router.shapes import BackendStatus, RoutedModel, RoutedModels, RouterHealth, Version
from shunter.validation import Json

_PROMPTED = (CHAT, COMPLETION, INFILL, "/completion", *AGENT_REQUESTS)
_OTHER_WORK = (
    "/v1/batch",
    "/v1/systemone",
    "/v1/embeddings",
    "/embedding",
    *RERANK_PATHS,
    "/v1/score",
)
_TOKENISING_CHATS = (
    "/tokenize",
    "/v1/tokenize",
    "/apply-template",
    "/v1/messages/count_tokens",
    f"{CHAT}/render",
)
_LIGHT = (*_TOKENISING_CHATS, "/detokenize", f"{COMPLETION}/render")
_WITH_IMAGES = (CHAT, "/v1/batch", *AGENT_REQUESTS, *_TOKENISING_CHATS)

router = APIRouter(dependencies=[KEYED])
health_router = APIRouter()


async def _registry(connection: HTTPConnection) -> Any:
    return connection.app.state.registry


Registry = Annotated[BackendRegistry, Depends(_registry)]


def create_router_app(registry: BackendRegistry, settings: ServerSettings) -> ASGIApp:
    """The registry runs for the application's lifespan."""
    app = create_app(
        [router, health_router],
        settings,
        ENVELOPES,
        document=cache(partial(_document, keyed=bool(settings.api_key))),
        lifespan=lambda _: registry.running(),
    )
    app.state.registry = registry
    return app


def _document(*, keyed: bool) -> Json:
    """A POST takes and gives what an engine's does."""
    # Building an engine's routes would slow every router's start.
    from shunter.server.app import engine_routers

    shared = {*_PROMPTED, *_OTHER_WORK, *_LIGHT, "/v1/cancel/{id}", "/v1/cache/purge"}
    routes = (route for _, each in engine_routers() for route in each.routes)
    relayed = APIRouter(routes=[route for route in routes if getattr(route, "path", "") in shared])
    return describe([relayed, router, health_router, document_router], ENVELOPES, keyed=keyed)


async def forward(registry: Registry, call: CurrentCall) -> Response:
    """Answered by one of the model's back ends, which `X-Shunter-Route` names."""
    began, logic = time.monotonic(), registry.config.routing.logic
    # Only images may make a body larger, which is for the engine to judge.
    tokenises = logic.reads_tokens and len(call.body) <= MAX_BODY_BYTES

    def prepare(fields: Json) -> tuple[BackendPool, UpstreamRequest, HashedPrompt]:
        pool = registry.pool(fields.get("model"))
        key = registry.settings.backend_api_key
        # A seed from here would overrule an engine's `--seed`, which repeats a stream just as well.
        seeded = fields.get("seed") is None and any(b.has_default_seed for b in pool.backends)
        request = upstream_request(
            call, fields, pool.model, key, is_adapter=pool.is_adapter, seeds=not seeded
        )
        return pool, request, _hash_locally(request, pool.hasher if tokenises else None, logic)

    pool, request, prompt = await with_json(call.body, prepare)
    if tokenises and isinstance(pool.hasher, RemoteHasher):
        prompt = await pool.hasher.hash(request) or prompt
    registry.metrics.hashing_seconds.observe(time.monotonic() - began)
    relay = Relay(registry, pool, request, prompt)
    call.held.callback(lambda: call.log_fields.update(route=relay.route))
    return relay


for path in (*_PROMPTED, *_OTHER_WORK, *_LIGHT):
    limit = MAX_CHAT_BYTES if path in _WITH_IMAGES else MAX_BODY_BYTES
    admission = body(Json, limit=limit, pending=path not in _LIGHT)
    router.post(path, name=path, dependencies=admission, response_model=Json)(forward)


@router.websocket("/v1/ws/completions")
async def converse(registry: Registry, call: CurrentCall, socket: WebSocket) -> None:
    await relay_websocket(registry, call, socket)


@router.post("/v1/cancel/{id}", dependencies=body())
async def cancel(registry: Registry, call: CurrentCall, id: str) -> Json:
    """Stops the reply that has this id, on whichever back end it is running."""
    current = ChainMap(*registry.replayed_ids.values()).get(id, id)
    await _tell_all(registry, call, f"/v1/cancel/{quote(current, safe='')}")
    return {"status": "ok", "cancelled": id}


@router.post("/v1/cache/purge", dependencies=body())
async def purge_cache(registry: Registry, call: CurrentCall) -> Json:
    """Empties the prefix cache of every back end that has this route."""
    answers = await _tell_all(registry, call, call.route)
    for backend in answers:
        backend.cache.clear()
    purged = sum(answer.get("purged_blocks", 0) for answer in answers.values())
    return {"status": "ok", "purged_blocks": purged}


@router.get("/v1/models", response_model=RoutedModels)
async def list_models(registry: Registry) -> Response:
    """The models of all back ends, and their aliases."""
    return JsonResponse({"object": "list", "data": list(registry.models().values())})


@router.get("/v1/models/{id:path}", response_model=RoutedModel)
async def describe_model(registry: Registry, id: str) -> Response:
    """One entry of the list."""
    registry.pool(id)
    return JsonResponse(registry.models()[id])


@router.get("/engines", response_model=list[BackendStatus])
async def list_engines(registry: Registry) -> Response:
    """Every back end, whether it is up or not."""
    return JsonResponse(registry.statuses())


@health_router.get(
    "/health",
    response_model=RouterHealth,
    responses={503: {"model": RouterHealth, "description": "No back end is up."}},
)
async def health(registry: Registry, call: CurrentCall) -> Response:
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
        call.guards.authenticate(call.caller)
        report |= {"discovery_problem": registry.problem, "backends": backends}
    return JsonResponse(report, 200 if healthy else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(registry: Registry) -> Response:
    """The router's own Prometheus series."""
    registry.metrics.observe(registry.statuses())
    text = await asyncio.to_thread(generate_latest, registry.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/version")
async def show_version() -> Version:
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
