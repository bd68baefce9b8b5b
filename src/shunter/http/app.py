"""Assembles routers into an application, behind the guards that every request passes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.routing import Route

from shunter.http.calls import KEYED, CallMiddleware, JsonBody
from shunter.http.errors import ApiError, Envelope, ErrorReply
from shunter.http.guards import Guards
from shunter.http.not_found import NotFound
from shunter.http.origins import ANY, OriginMiddleware, OriginPolicy
from shunter.http.responses import JsonResponse
from shunter.http.settings import ServerSettings
from shunter.validation import Json

_SCHEMA = "#/components/schemas/{model}"


def create_app(
    routers: Sequence[APIRouter],
    settings: ServerSettings,
    envelopes: Mapping[str, Envelope],
    *,
    elsewhere: Mapping[str, str] | None = None,
    lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]] | None = None,
) -> FastAPI:
    """`envelopes` has the paths whose errors are not OpenAI's.

    `elsewhere` has the paths of other tasks, each with the reason for refusing it.
    """
    policy = OriginPolicy(settings)
    declared = [route for router in routers for route in router.routes]
    routes = [route for route in declared if isinstance(route, APIRoute)]
    not_found = NotFound((getattr(route, "path", "/") for route in declared), elsewhere or {})
    cors = Middleware(
        CORSMiddleware,
        allow_origins=[ANY] if policy.allows_any_origin else [],
        allow_origin_regex=".*",  # `OriginMiddleware` has refused the others.
        allow_methods=["GET", "POST", "OPTIONS"],
        allow_headers=["*"],  # SDKs send headers of their own, such as `x-stainless-*`.
        allow_private_network=True,
        expose_headers=["*"],
    )
    app = FastAPI(
        title="Shunter",
        version=version("shunter"),
        openapi_url=None,  # FastAPI's own route would need no key.
        redirect_slashes=False,
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"default": {"model": ErrorReply, "description": "Failure"}},
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(OriginMiddleware, policy),
            cors,
            Middleware(CallMiddleware, Guards(settings), envelopes),
        ],
        exception_handlers={404: not_found.answer, 405: _wrong_method},
    )
    app.router.default = not_found  # Or a WebSocket's handshake would get a bare 403.
    # Otherwise this would ask for a model whose id is empty.
    app.router.routes.append(Route("/v1/models/", not_found))
    for router in routers:
        app.include_router(router)
    document = cache(partial(_describe, app, routes, keyed=bool(settings.api_key)))

    @app.get("/openapi.json", dependencies=[KEYED], response_model=Json)
    async def openapi() -> Response:
        """This document."""
        return JsonResponse(await asyncio.to_thread(document))

    return app


async def _wrong_method(request: Request, error: Exception) -> Response:
    allowed = getattr(error, "headers", {}).get("Allow", "GET")
    message, headers = f"This route takes {allowed} requests.", {"Allow": f"{allowed}, OPTIONS"}
    raise ApiError(405, message, code="not_found", headers=headers)


def _describe(app: FastAPI, routes: Sequence[APIRoute], *, keyed: bool) -> Json:
    """FastAPI's document, with the bodies and the key, which it never sees."""
    document = app.openapi()
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    def schema(*kinds: Any) -> Json:
        adapters: list[Any] = [(kind, "validation", TypeAdapter(kind)) for kind in kinds]
        found, definitions = TypeAdapter.json_schemas(adapters, ref_template=_SCHEMA)
        components["schemas"] |= definitions.get("$defs", {})
        first, *others = found.values()
        return {"anyOf": [first, *others]} if others else first

    for route in routes:
        for operation in document["paths"][route.path_format].values():
            if keyed and KEYED in route.dependencies:
                operation["security"] = [{"key": []}]
            for body in (each.dependency for each in route.dependencies):
                if isinstance(body, JsonBody) and body.models:
                    content = {"application/json": {"schema": schema(*body.models)}}
                    operation["requestBody"] = {"required": True, "content": content}
                if isinstance(body, JsonBody) and body.events:
                    success = operation["responses"]["200"]["content"]
                    success["text/event-stream"] = {"x-event-data": schema(body.events)}
    return document
