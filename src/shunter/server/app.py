"""Assembles routers into an ASGI application."""

import asyncio
from collections.abc import Sequence
from functools import cache, partial

from starlette import routing
from starlette.types import ASGIApp

from shunter.server.cors import Cors
from shunter.server.endpoint import Endpoint, SocketEndpoint
from shunter.server.gate import Gate
from shunter.server.not_found import NotFound
from shunter.server.openapi import describe
from shunter.server.origins import OriginPolicy
from shunter.server.pages import Pages
from shunter.server.routing import Call, Reply, Route, Router, S
from shunter.server.settings import ServerSettings
from shunter.serving import ServingProfile


def create_app(
    served: S,
    routers: Sequence[Router[S]],
    settings: ServerSettings,
    profile: ServingProfile | None = None,
    *,
    pages: bool = False,
) -> ASGIApp:
    profile = profile or ServingProfile()
    gate = Gate(settings)
    routes = [route for router in routers for route in router.routes]
    document = cache(partial(describe, routes, keyed=bool(settings.api_key)))

    async def openapi(served: S, call: Call) -> Reply:
        """This document."""
        return await asyncio.to_thread(document)

    routes.append(Route("GET", "/openapi.json", openapi, reply=dict[str, object]))
    paths = [route.path for route in routes] + [path for each in routers for path in each.sockets]
    not_found = NotFound(paths)
    # Otherwise this would ask for a model whose id is empty.
    table: list[routing.BaseRoute] = [routing.Route("/v1/models/", not_found)]
    table += [
        routing.Route(route.path, Endpoint(route, served, gate, profile.wrong_method_status))
        for route in routes
    ]
    table += [
        routing.WebSocketRoute(path, SocketEndpoint(path, handler, served, gate))
        for router in routers
        for path, handler in router.sockets.items()
    ]
    app = routing.Router(table, redirect_slashes=False, default=not_found)
    return Cors(Pages(app) if pages else app, OriginPolicy(settings), profile.preflight_status)
