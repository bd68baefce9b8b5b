"""The routes that concern all of the models. None loads one unless it is asked to."""

import asyncio
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Literal, NotRequired
from urllib.parse import quote

import aiohttp
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from shunter.http.app import create_app
from shunter.http.bodies import with_json
from shunter.http.calls import KEYED, Call, CurrentCall, body
from shunter.http.responses import JsonResponse
from shunter.http.settings import ServerSettings
from shunter.protocols import ENVELOPES
from shunter.server import page
from shunter.server.app import describe_all_tasks
from shunter.server.routes.control import Cancelled
from shunter.server.routes.models import SystemOneEntry
from shunter.server.routes.status import Readiness
from shunter.supervisor import metrics
from shunter.supervisor.model import ServedModel, Status
from shunter.supervisor.relay import relayed_routes
from shunter.supervisor.selection import find, select
from shunter.supervisor.supervisor import CurrentSupervisor, Supervisor
from shunter.tasks import Capability
from shunter.validation import Input, Json, validate

router = APIRouter(dependencies=[KEYED])
health_router = APIRouter()

_ANSWER_SECONDS = 5
"""For what is asked of every loaded model, so that a frozen one holds up no other."""


class LoadState(TypedDict):
    value: Status
    error: NotRequired[str]
    memory_mb: NotRequired[int]
    pid: NotRequired[int]


class ServedEntry(TypedDict):
    """The optional fields are an engine's, and come with the model's first load."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    capabilities: list[Capability]
    status: LoadState
    aliases: NotRequired[list[str]]
    parent: NotRequired[str]
    parameter_count: NotRequired[int]
    quantization: NotRequired[str]
    architecture: NotRequired[str]
    max_model_len: NotRequired[int]
    context_length: NotRequired[int]
    last_message_only: NotRequired[bool]
    window_slides: NotRequired[bool]


class ServedList(TypedDict):
    object: Literal["list"]
    data: list[ServedEntry]
    models: NotRequired[list[SystemOneEntry]]
    """Of the decision models."""


class Overview(TypedDict):
    name: str
    version: str
    models: list[str]
    openapi: str


class ServerHealth(TypedDict):
    status: Literal["ok", "degraded"]
    version: str
    models: dict[Status, int]


class ModelRequest(Input):
    model: str


class Success(TypedDict):
    success: Literal[True]


def create_supervisor_app(supervisor: Supervisor, settings: ServerSettings) -> ASGIApp:
    """The supervisor runs for the application's lifespan."""
    own = [router, health_router]
    relayed = relayed_routes({getattr(route, "path", "") for each in own for route in each.routes})
    described = cache(partial(describe_all_tasks, own, keyed=bool(settings.api_key)))
    app = create_app(
        [*own, relayed],
        settings,
        ENVELOPES,
        document=lambda: described()(_listing(supervisor)),
        lifespan=lambda _: supervisor.running(),
    )
    app.state.supervisor = supervisor
    return page.mounted_on(app)


@router.get("/")
async def home(supervisor: CurrentSupervisor) -> Overview:
    """Names the server and its models. A browser gets the web page instead."""
    names = [model.name for model in supervisor.models]
    return Overview(name="Shunter", version=_version(), models=names, openapi="/openapi.json")


@router.get("/v1/models", response_model=ServedList)
async def list_models(supervisor: CurrentSupervisor) -> Response:
    """Every model, loaded or not, and after each its adapters."""
    described = filter(None, (model.description for model in supervisor.models))
    deciding = [entry for description in described for entry in description.system_one]
    listing = {"object": "list", "data": _listing(supervisor)}
    return JsonResponse(listing | {"models": deciding} if deciding else listing)


@router.get("/v1/models/{id:path}", response_model=ServedEntry)
async def describe_model(supervisor: CurrentSupervisor, id: str) -> Response:
    """One entry of the list."""
    entries = find(supervisor.models, id).listing()
    return JsonResponse(next((each for each in entries if each["id"] == id), entries[0]))


@router.post("/models/load", dependencies=body(ModelRequest, pending=True))
async def load_model(supervisor: CurrentSupervisor, call: CurrentCall) -> Success:
    """Loads a model ahead of its first request, and answers when that is done."""
    with supervisor.lease(await _named_model(supervisor, call)) as lease:
        await lease
    return Success(success=True)


@router.post("/models/unload", dependencies=body(ModelRequest, pending=True))
async def unload_model(supervisor: CurrentSupervisor, call: CurrentCall) -> Success:
    """Unloads a model once it has finished the requests in hand, and then answers."""
    await supervisor.unload(await _named_model(supervisor, call))
    return Success(success=True)


@router.post("/v1/cancel/{id}", dependencies=body())
async def cancel(supervisor: CurrentSupervisor, id: str) -> Cancelled:
    """Stops the reply that has this id, whichever model is writing it."""
    await _ask_all(supervisor, f"/v1/cancel/{quote(id, safe='')}", {})
    return Cancelled(status="ok", cancelled=id)


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus(supervisor: CurrentSupervisor) -> Response:
    """The loaded models' Prometheus metrics, and which models those are."""
    families = [*metrics.own_families(supervisor)]
    pages = await _ask_all(supervisor, "/metrics")
    text = await asyncio.to_thread(metrics.merge, families, pages)
    return Response(text, media_type="text/plain; version=0.0.4")


@health_router.get("/health")
async def health(supervisor: CurrentSupervisor) -> ServerHealth:
    """Counts the models in each state. It is `degraded` if one has failed."""
    states = [model.status for model in supervisor.models]
    counts = {state: states.count(state) for state in states}
    status: Literal["ok", "degraded"] = "degraded" if "failed" in counts else "ok"
    return ServerHealth(status=status, version=_version(), models=counts)


@health_router.get("/ready")
async def ready() -> Readiness:
    """A request for a model that is not loaded waits, so the server is ready once it answers."""
    return Readiness(ready=True)


def _listing(supervisor: Supervisor) -> list[Json]:
    return [entry for model in supervisor.models for entry in model.listing()]


@cache
def _version() -> str:
    return version("shunter")


async def _named_model(supervisor: Supervisor, call: Call) -> ServedModel:
    request = await with_json(call.body, partial(validate, ModelRequest))
    return select(supervisor.models, request.model, None)


async def _ask_all(supervisor: Supervisor, path: str, body: Json | None = None) -> list[bytes]:
    """The answers of those loaded models that give one."""
    answers = []

    async def ask(model: ServedModel) -> None:
        if model.pool and model.child:
            with suppress(aiohttp.ClientError, TimeoutError):
                status, answer = await asyncio.wait_for(
                    model.child.ask(path, body), _ANSWER_SECONDS
                )
                answers.extend([answer] if status == 200 else [])

    await asyncio.gather(*map(ask, supervisor.models))
    return answers
