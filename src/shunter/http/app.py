"""Assembles routers into an application, behind the guards that every request passes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from starlette.routing import Route

from shunter.http.calls import KEYED, CallMiddleware
from shunter.http.errors import ApiError, Envelope
from shunter.http.guards import Guards
from shunter.http.not_found import NotFound
from shunter.http.origins import ANY, OriginMiddleware, OriginPolicy
from shunter.http.responses import JsonResponse
from shunter.http.settings import ServerSettings
from shunter.http.spellings import SpellingMiddleware
from shunter.validation import Json

document_router = APIRouter(dependencies=[KEYED])


@document_router.get("/openapi.json", response_model=Json)
async def openapi(request: Request) -> Response:
    """This document, in OpenAPI 3.1."""
    return JsonResponse(await asyncio.to_thread(request.app.state.document))


def create_app(
    routers: Sequence[APIRouter],
    settings: ServerSettings,
    envelopes: Mapping[str, Envelope],
    *,
    document: Callable[[], Json],
    elsewhere: Mapping[str, str] | None = None,
    lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]] | None = None,
) -> FastAPI:
    """`envelopes` has the paths whose errors are not OpenAI's.

    `elsewhere` has the paths of other tasks, each with the reason for refusing it. `document`
    makes `/openapi.json` at each request, in a thread.
    """
    policy = OriginPolicy(settings)
    declared = [route for router in routers for route in router.routes]
    paths = [getattr(route, "path", "/") for route in declared]
    not_found = NotFound(paths, elsewhere or {})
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
        openapi_url=None,  # FastAPI's own route would need no key.
        redirect_slashes=False,
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        middleware=[
            Middleware(SpellingMiddleware, [*paths, *(elsewhere or ())]),
            Middleware(OriginMiddleware, policy),
            cors,
            Middleware(CallMiddleware, Guards(settings), envelopes),
        ],
        exception_handlers={404: not_found.answer, 405: _wrong_method},
    )
    app.router.default = not_found  # Or a WebSocket's handshake would get a bare 403.
    # Otherwise this would ask for a model whose id is empty.
    app.router.routes.append(Route("/v1/models/", not_found))
    for router in (*routers, document_router):
        app.include_router(router)
    app.state.document = document
    return app


async def _wrong_method(request: Request, error: Exception) -> Response:
    allowed = getattr(error, "headers", {}).get("Allow", "GET")
    message, headers = f"This route takes {allowed} requests.", {"Allow": f"{allowed}, OPTIONS"}
    raise ApiError(405, message, code="not_found", headers=headers)
