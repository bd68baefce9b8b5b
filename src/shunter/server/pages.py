"""Serves the files of `page/`: the web page at `/`, and the API's reference at `/docs`."""

from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Framing is allowed, because that is how a Hugging Face Space shows its page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class Pages:
    """The files are the same on every server, so they need no key. What they fetch does."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._files = {
            f"/page/{path.name}": Response(path.read_bytes(), 200, _HEADERS, media_type)
            for path in _FOLDER.iterdir()
            if (media_type := _MEDIA_TYPES.get(path.suffix))
        }
        self._files["/"] = self._files.pop("/page/index.html")
        self._files["/docs"] = self._files.pop("/page/docs.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._find(scope) or self._app)(scope, receive, send)

    def _find(self, scope: Scope) -> Response | None:
        if scope.get("method") not in ("GET", "HEAD"):
            return None
        if scope["path"] == "/" and "text/html" not in Headers(scope=scope).get("accept", ""):
            return None
        return self._files.get(scope["path"])
