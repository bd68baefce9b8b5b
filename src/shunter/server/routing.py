"""How a file of routes declares them. The declarations drive both serving and OpenAPI."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp
from starlette.websockets import WebSocket

from shunter.chat import Caller, Prompt
from shunter.chat.prompter import LOSSES
from shunter.server import replies
from shunter.server.gate import Gate
from shunter.server.intake import MAX_BODY_BYTES

S = TypeVar("S")
"""What is being served. Every handler is given it."""


@dataclass(slots=True)
class Call:
    """One request that has been let in."""

    connection: HTTPConnection
    caller: Caller
    route: str
    gate: Gate
    body: bytes = b""
    held: ExitStack = field(default_factory=ExitStack)
    """Released when the reply has been sent, or the client has gone."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For its line in the log: ids and figures, never a caller's text."""
    headers: dict[str, str] = field(default_factory=dict)
    """For its reply, whatever form that takes. Never a caller's text either."""

    def report_losses(self, prompts: Iterable[Prompt]) -> None:
        """Puts what will not reach the model in the log, and in a header of the reply."""
        for prompt in prompts:
            for name, count in prompt.losses().items():
                self.notes[name] = self.notes.get(name, 0) + count
        if losses := [f"{name}={self.notes[name]}" for name in LOSSES if name in self.notes]:
            self.headers["x-shunter-shortened"] = ", ".join(losses)

    @property
    def address(self) -> str:
        return self.connection.client.host if self.connection.client else ""


Reply = Mapping[str, object] | list[Any] | ASGIApp
"""JSON, or a response that sends itself."""
Handler = Callable[[S, Call], Awaitable[Reply]]
SocketHandler = Callable[[S, Call, WebSocket], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Route(Generic[S]):
    method: str
    path: str
    handler: Handler[S]
    """Its docstring describes the route."""
    body: object = None
    reply: object = None
    """The type of the JSON reply, or else the reply's media type."""
    events: object = None
    """The type of each event, if the reply can be a stream."""
    failures: Mapping[int, object] = field(default_factory=dict)
    """The types of replies, other than the error envelope, that come with another status."""
    public: bool = False
    """It needs no key."""
    works: bool = False
    """It gives the engine work, so it counts as pending and can be refused under load."""
    body_limit: int = MAX_BODY_BYTES
    error_reply: Callable[[Exception], ASGIApp] = replies.error_reply
    """For a dialect with an error envelope of its own. `errors.explain` gives the status."""


class Router(Generic[S]):
    def __init__(self) -> None:
        self.routes: list[Route[S]] = []
        self.sockets: dict[str, SocketHandler[S]] = {}

    def get(self, path: str, **traits: Any) -> Callable[[Handler[S]], Handler[S]]:
        """`traits` are the optional fields of `Route`."""
        return self._declare("GET", path, traits)

    def post(self, path: str, **traits: Any) -> Callable[[Handler[S]], Handler[S]]:
        return self._declare("POST", path, traits)

    def websocket(self, path: str) -> Callable[[SocketHandler[S]], SocketHandler[S]]:
        return lambda handler: self.sockets.setdefault(path, handler)

    def _declare(
        self, method: str, path: str, traits: Mapping[str, Any]
    ) -> Callable[[Handler[S]], Handler[S]]:
        def add(handler: Handler[S]) -> Handler[S]:
            self.routes.append(Route(method, path, handler, **traits))
            return handler

        return add
