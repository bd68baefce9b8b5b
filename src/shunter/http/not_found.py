"""Answers a path that is no route, and says what to change if its base URL is nearly right.

`spellings` has the few other paths that are served. Serving every near miss would defeat a proxy
that guards routes by their paths. No message holds any of the caller's text.
"""

from collections.abc import Iterable, Mapping

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shunter.errors import RequestError
from shunter.http.errors import ApiError
from shunter.http.responses import error_response, logged_response

_BASE_URL = (
    "The base URL is this server's address followed by /v1, or the address alone for a client "
    "that adds /v1 itself, as Anthropic's do."
)
_OLLAMAS_API = (
    "That is Ollama's own API. Set the client to an OpenAI-compatible provider, with this server's "
    "address followed by /v1 as its base URL."
)
_OLLAMA = ("chat", "embed", "embeddings", "generate", "ps", "pull", "show", "tags", "version")
_LLAMA_SERVER = {
    "/slots": "There are no slots here. /v1/monitor shows the queue.",
    "/lora-adapters": "/v1/lora/list shows the adapters, and a request names one as its model.",
}


class NotFound:
    def __init__(self, paths: Iterable[str], elsewhere: Mapping[str, str]) -> None:
        self._paths = {path for path in paths if path != "/" and "{" not in path}
        self._elsewhere = elsewhere

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self.answer(HTTPConnection(scope)))(scope, receive, send)

    async def answer(self, request: HTTPConnection, _: Exception | None = None) -> Response:
        if reason := self._elsewhere.get(request.scope["path"]):
            raise RequestError(reason)
        advice = self._advice(request.scope["path"].lower())
        message = f"There is no such route. {advice or '/openapi.json lists them.'}"
        error = ApiError(404, message, code="not_found")
        return logged_response(error) if advice else error_response(error)

    def _advice(self, path: str) -> str | None:
        tidy = "/" + "/".join(filter(None, path.split("/")))
        if tidy == "/v1":
            return "This is the base URL. A request adds a route, such as /chat/completions."
        if tidy.endswith(tuple(f"/api/{name}" for name in _OLLAMA)):
            return _OLLAMAS_API
        if tidy in _LLAMA_SERVER:
            return f"That is llama-server's own API. {_LLAMA_SERVER[tidy]}"
        meant = [each for each in self._paths if tidy.endswith(each.removeprefix("/v1"))]
        if not meant:
            return None
        route = max(meant, key=lambda each: (tidy.endswith(each), len(each)))
        return f"The route is {route}. {_change(path, tidy, route)}"


def _change(path: str, tidy: str, route: str) -> str:
    same = route in (tidy, f"/v1{tidy}")
    if same and "//" in path:
        return "Remove the slash from the end of the base URL."
    if same:
        return "Write it in lower case, without a slash at the end."
    if tidy == f"/v1{route}":
        return "Remove /v1 from the base URL."
    return _BASE_URL
