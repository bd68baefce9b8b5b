"""Serves a route under the other paths that clients use for it, chiefly without `/v1`.

The path is replaced before anything else reads it, so guards, limits, error envelopes, logs and
metrics know only the route's own.
"""

from collections.abc import Collection

from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

_OF_LLAMA_SERVER = {
    "/v1/health": "/health",
    "/reranking": "/v1/rerank",
    "/v1/reranking": "/v1/rerank",
}


class SpellingMiddleware:
    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        """One of the `paths` keeps its meaning: `/metrics` is not `/v1/metrics`."""
        self._app = app
        self._paths = frozenset(paths)
        self._patterns = [compile_path(path)[0] for path in paths if "{" in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not self._is_route(path := scope["path"]):
            meant = _OF_LLAMA_SERVER.get(path, f"/v1{path}")
            if self._is_route(meant):
                scope = {**scope, "path": meant}
        await self._app(scope, receive, send)

    def _is_route(self, path: str) -> bool:
        return path in self._paths or any(pattern.match(path) for pattern in self._patterns)
