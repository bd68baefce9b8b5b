"""Serves the files of `static/`: the web page at `/`, and the API's reference at `/docs`.

They are the same on every server, so they need no key. What they fetch does.
"""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

# Framing is allowed, because that is how a Hugging Face Space shows its page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'"
)
# RapiDoc lays itself out with `style` attributes. They can fetch nothing from another host.
_REFERENCE_POLICY = f"{_POLICY}; style-src-attr 'unsafe-inline'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    # A browser would otherwise look up the host of any link that a model writes.
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class _Files(StaticFiles):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            raise HTTPException(404)
        await super().__call__(scope, receive, send)

    def file_response(self, full_path: Any, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *arguments, **options)
        response.headers.update(_HEADERS)
        if Path(full_path).name == "docs.html":
            response.headers["Content-Security-Policy"] = _REFERENCE_POLICY
        return response


def mounted_on(app: FastAPI) -> ASGIApp:
    app.mount("/page", _Files(directory=Path(__file__).with_name("static")))

    async def with_pages(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path == "/docs":
            scope = {**scope, "path": "/page/docs.html"}
        elif path == "/" and "text/html" in Headers(scope=scope).get("accept", ""):
            scope = {**scope, "path": "/page/index.html"}
        await app(scope, receive, send)

    return with_pages
