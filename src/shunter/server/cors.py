"""Lets pages from the allowed origins call the API, and refuses the others."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shunter.server.origins import OriginPolicy
from shunter.server.replies import logged_reply

_USUAL_HEADERS = "Content-Type, Authorization, X-Api-Key, X-Conversation-Id, X-Session-Id"


class Cors:
    """Unlike Starlette's, it answers every `OPTIONS`, and marks replies to requests of no origin.

    An origin that is not allowed is refused outright, since browsers send simple requests and
    open WebSockets without asking first.
    """

    def __init__(self, app: ASGIApp, policy: OriginPolicy, preflight_status: int = 200) -> None:
        self._app = app
        self._policy = policy
        self._preflight_status = preflight_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = Headers(scope=scope)
        if refusal := self._policy.refusal(request.get("host"), request.get("origin")):
            await logged_reply(refusal)(scope, receive, send)
            return
        granted = [(name.encode(), value.encode("latin-1")) for name, value in self._grant(request)]

        async def send_granted(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *granted]
            await send(message)

        app = self._app
        if scope.get("method") == "OPTIONS":
            app = Response(None, self._preflight_status, {"Access-Control-Max-Age": "600"})
        await app(scope, receive, send_granted)

    def _grant(self, request: Headers) -> list[tuple[str, str]]:
        # SDKs send headers of their own, such as `x-stainless-*`, so allow whatever is asked for.
        allowed = request.get("access-control-request-headers", _USUAL_HEADERS)
        headers = [
            ("access-control-allow-methods", "GET, POST, OPTIONS"),
            ("access-control-allow-headers", allowed),
            ("access-control-expose-headers", "*"),
        ]
        if self._policy.allows_any_origin:
            return [("access-control-allow-origin", "*"), *headers]
        if origin := request.get("origin"):
            headers.append(("access-control-allow-origin", origin))
        return [("vary", "Origin"), *headers]
