"""An engine's routes, each handed to the model that a request names, behind the same limits."""

from collections.abc import Collection, Iterator
from functools import partial

import aiohttp
from fastapi import APIRouter, Response, WebSocket
from fastapi.routing import APIRoute, APIWebSocketRoute

from shunter.adapters import UNNAMED
from shunter.decisions import parse_document
from shunter.errors import RequestError, blaming
from shunter.http.bodies import WORKERS, with_json
from shunter.http.calls import Call, CurrentCall
from shunter.http.errors import ApiError
from shunter.http.responses import JsonResponse
from shunter.http.websocket import answer_in_turn
from shunter.protocols.systemone import SystemOneFault
from shunter.router.relay.response import Relay, unavailable
from shunter.router.relay.websocket import answer_frame, engine_socket
from shunter.router.request import forwarded_headers, upstream_request
from shunter.router.routing.prompts import HashedPrompt
from shunter.server.app import engine_routers
from shunter.server.routes.adapters import LoadRequest
from shunter.supervisor.model import ServedModel
from shunter.supervisor.selection import select
from shunter.supervisor.supervisor import CurrentSupervisor, Supervisor
from shunter.validation import Json, validate

_LOAD_ADAPTER, _UNLOAD_ADAPTER = "/v1/lora/load", "/v1/lora/unload"


def relayed_routes(excluded: Collection[str]) -> APIRouter:
    relayed = APIRouter()
    for capability, router in engine_routers():
        for route in router.routes:
            if isinstance(route, APIWebSocketRoute):
                relayed.websocket(route.path, dependencies=route.dependencies)(_converse)
            elif isinstance(route, APIRoute) and route.path not in excluded:
                endpoint = _get if route.methods == {"GET"} else _Post(capability)
                relayed.add_api_route(
                    route.path,
                    endpoint,
                    methods=list(route.methods or ()),
                    dependencies=route.dependencies,
                    name=route.path,
                )
    return relayed


class _Post:
    def __init__(self, capability: str | None) -> None:
        self._capability = capability

    async def __call__(self, supervisor: CurrentSupervisor, call: CurrentCall) -> Response:
        fields = await self._fields(call)
        name = _named(call, fields)
        try:
            model = self._select(supervisor, call, name, fields)
        except RequestError as error:
            if self._capability != "decisions":
                raise
            fault = SystemOneFault(loc=["body", "model"], msg=str(error), type="value_error.model")
            return JsonResponse({"detail": [fault]}, 422)
        call.log_fields["model"] = model.name
        pool = await call.held.enter_context(supervisor.lease(model))
        if call.route in (_LOAD_ADAPTER, _UNLOAD_ADAPTER):
            try:
                return await _change_adapters(supervisor, model, call, fields)
            except aiohttp.ClientError:
                raise unavailable(pool) from None
        # The engine is left to judge such a name, as an adapter can have gone while this waited.
        is_adapter = name not in (*model.names, *UNNAMED)
        key = supervisor.settings.backend_api_key
        request = upstream_request(call, fields, name, key, is_adapter=is_adapter, seeds=False)
        call.logged_upstream = True
        return Relay(supervisor, pool, request, HashedPrompt(0))

    async def _fields(self, call: Call) -> Json:
        """A decision model's clients match the wording and the status of its refusals."""
        if self._capability == "decisions":
            return await WORKERS.run(call.body, partial(parse_document, call.body))
        return await with_json(call.body, dict) if call.body else {}

    def _select(
        self, supervisor: Supervisor, call: Call, name: object, fields: Json
    ) -> ServedModel:
        """A batch is one engine's, which would take its items' models for its own names."""
        choose = partial(select, supervisor.models, capability=self._capability)
        items = dict(_items(fields)) if call.route == "/v1/batch" else {}
        model = choose(next(iter(items.values()), name) if name in UNNAMED else name)
        for index, other in items.items():
            with blaming(f"Request {index}"):
                if choose(other) is not model:
                    raise RequestError("a batch is for one model and its adapters", param="model")
        return model


async def _get(supervisor: CurrentSupervisor, call: CurrentCall) -> Response:
    """Watching a model neither loads it nor keeps it loaded."""
    query = call.connection.query_params
    model = select(supervisor.models, query.get("model"), None)
    if not (pool := model.pool):
        message = f"{model.name} is not loaded. A request that gives it work loads it."
        raise ApiError(409, message, param="model", code="model_not_loaded")
    headers = forwarded_headers(call, supervisor.settings.backend_api_key)
    url = pool.backends[0].url + call.route
    try:
        async with supervisor.http.get(url, params=query.multi_items(), headers=headers) as reply:
            kind = reply.headers.get("content-type")
            return Response(await reply.read(), reply.status, media_type=kind)
    except aiohttp.ClientError:
        raise unavailable(pool) from None


async def _converse(supervisor: CurrentSupervisor, call: CurrentCall, socket: WebSocket) -> None:
    """Each message has a connection of its own, so that an open socket keeps no model loaded."""

    async def answer(turn: Call) -> None:
        name = _named(call, await with_json(turn.body, dict))
        model = select(supervisor.models, name, "text")
        pool = await turn.held.enter_context(supervisor.lease(model))
        backend, name = pool.backends[0], name if isinstance(name, str) else model.name
        async with engine_socket(supervisor, pool, backend, call, name) as engine:
            await answer_frame(backend, engine, socket, turn)

    await socket.accept()
    await answer_in_turn(socket, call, answer)


async def _change_adapters(
    supervisor: Supervisor, model: ServedModel, call: Call, fields: Json
) -> Response:
    """A change must outlast the process in which it was made."""
    if loads := call.route == _LOAD_ADAPTER:
        name = validate(LoadRequest, fields).served_name
        if any(each.answers_to(name) for each in supervisor.models if each is not model):
            message = "Another model, or an adapter of one, has that name."
            raise RequestError(message, param="name", code="invalid_adapter")
    status, reply = await supervisor.change_adapters(model, fields, loads=loads)
    return Response(reply, status, media_type="application/json")


def _named(call: Call, fields: Json) -> object:
    name = fields.get("model")
    return call.connection.query_params.get("model", name) if name in UNNAMED else name


def _items(batch: Json) -> Iterator[tuple[int, object]]:
    """The requests that name a model, by their places."""
    requests = batch.get("requests")
    for index, item in enumerate(requests if isinstance(requests, list) else ()):
        if isinstance(item, dict) and item.get("model") not in UNNAMED:
            yield index, item["model"]
