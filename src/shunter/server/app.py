"""Assembles routers into an ASGI application."""

import asyncio
from collections.abc import Sequence
from functools import cache, partial

from starlette import routing
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter.server.cors import Cors
from shunter.server.endpoint import Endpoint, SocketEndpoint
from shunter.server.errors import ApiError
from shunter.server.gate import Gate
from shunter.server.openapi import describe
from shunter.server.replies import error_reply
from shunter.server.routing import Call, Reply, Route, Router, S
from shunter.server.settings import ServerSettings
from shunter.serving import ServingProfile


def create_app(
    served: S,
    routers: Sequence[Router[S]],
    settings: ServerSettings,
    profile: ServingProfile | None = None,
) -> ASGIApp:
    profile = profile or ServingProfile()
    gate = Gate(settings)
    routes = [route for router in routers for route in router.routes]
    document = cache(partial(describe, routes, keyed=bool(settings.api_key)))

    async def openapi(served: S, call: Call) -> Reply:
        """This document."""
        return await asyncio.to_thread(document)

    routes.append(Route("GET", "/openapi.json", openapi, reply=dict[str, object]))
    table: list[routing.BaseRoute] = [
        routing.Route(route.path, Endpoint(route, served, gate, profile.wrong_method_status))
        for route in routes
    ]
    table += [
        routing.WebSocketRoute(path, SocketEndpoint(path, handler, served, gate))
        for router in routers
        for path, handler in router.sockets.items()
    ]
    app = routing.Router(table, redirect_slashes=False, default=_no_such_route)
    return Cors(app, settings.allowed_origins, profile.preflight_status)


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    error = ApiError(404, "There is no such route. /openapi.json lists them.", code="not_found")
    await error_reply(error)(scope, receive, send)
