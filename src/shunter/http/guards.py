"""Who may come in: the key, the rate limit, and the bounds on pending work."""

import hmac
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers

from shunter.chat import Caller
from shunter.errors import OverloadedError
from shunter.http.errors import ApiError
from shunter.http.settings import ServerSettings

CALLER_HEADER = "x-shunter-caller"
"""Stands for the caller's key, where a router has replaced that by its own."""

_CONVERSATION_HEADERS = (
    "x-conversation-id",
    "x-session-id",
    "x-claude-code-session-id",
    "session-id",
    "x-openwebui-chat-id",
)
_USER_HEADERS = (
    CALLER_HEADER,
    "anthropic-user-profile-id",
    "anthropic-workspace-id",
    "x-openwebui-user-id",
)
_REMEMBERED_ADDRESSES = 65_536


def identify(headers: Headers) -> Caller:
    """The key counts even where none is needed: it is part of the prefix cache's scope."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Headers are read as Latin-1, where the last byte of a letter can pass for white space.
    key = bearer.strip(" \t") if scheme.lower() == "bearer" else ""
    # No header can hold a line feed, so two names never read as one.
    conversation, user = (
        "\n".join(filter(None, map(headers.get, names)))
        for names in (_CONVERSATION_HEADERS, _USER_HEADERS)
    )
    return Caller(key or headers.get("x-api-key", ""), conversation, user)


def is_authorised(caller: Caller, settings: ServerSettings) -> bool:
    key = settings.api_key
    # Headers are decoded as Latin-1, so this compares the bytes that were sent.
    return not key or hmac.compare_digest(caller.api_key.encode("latin-1"), key.encode())


class Guards:
    """Used only on the event loop."""

    def __init__(
        self, settings: ServerSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.settings = settings
        self._clock = clock
        self._pending = 0
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        """Each address's allowance and when it was last counted, least recent first."""

    def authenticate(self, caller: Caller) -> None:
        if not is_authorised(caller, self.settings):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                kind="authentication_error",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def charge(self, address: str) -> None:
        """Takes one request from the address's bucket, which refills in a minute."""
        limit = self.settings.rate_limit
        if not limit:
            return
        now = self._clock()
        allowance, counted = self._buckets.pop(address, (limit, now))
        allowance = min(limit, allowance + (now - counted) * limit / 60)
        self._buckets[address] = (allowance - 1 if allowance >= 1 else allowance, now)
        if len(self._buckets) > _REMEMBERED_ADDRESSES:
            self._buckets.popitem(last=False)
        if allowance < 1:
            raise ApiError(
                429,
                f"This address is limited to {limit} requests a minute.",
                kind="rate_limit_error",
                code="rate_limit_exceeded",
                headers={"Retry-After": "60"},
            )

    def check_room(self) -> None:
        if 0 < self.settings.max_pending <= self._pending:
            raise OverloadedError("The server has too many requests in hand. Try again shortly.")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Held for as long as a request is pending."""
        self.check_room()
        self._pending += 1
        try:
            yield
        finally:
            self._pending -= 1
