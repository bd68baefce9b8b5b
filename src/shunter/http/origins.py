"""Which web pages may call the server, and by which names it may be called.

Any page that its user visits can reach a server on loopback. The browser names that page in
`Origin`. A page can also point its own DNS name at loopback, and then counts as the server's own:
it sends no `Origin` with a GET, and only `Host` gives it away.
"""

import ipaddress
import re
import socket
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter.http.errors import ApiError
from shunter.http.responses import logged_response
from shunter.http.settings import ServerSettings

ANY = "*"
OPAQUE = "null"
"""The origin of a file opened in a browser, and of a sandboxed frame on any site."""

_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview", "wails")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(r"([a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\])(?::([0-9]{1,5}))?")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{0,63}")


class Authority(NamedTuple):
    host: str
    port: int | None = None


class Origin(NamedTuple):
    scheme: str
    authority: Authority

    def __str__(self) -> str:
        host, port = self.authority
        return f"{self.scheme}://{host}" + ("" if port is None else f":{port}")


def parse_authority(text: str) -> Authority | None:
    """What it returns has one spelling, and is safe to show and to log."""
    found = _AUTHORITY.fullmatch(text.lower())
    if not found or int(found[2] or 0) > 65535:
        return None
    host = found[1].removesuffix(".")
    if host.startswith("["):
        if not (address := _address(host)):
            return None
        host = f"[{address}]"
    return Authority(host, int(found[2]) if found[2] else None)


def parse_origin(text: str) -> Origin | None:
    """Likewise."""
    if text == "file://":
        return Origin("file", Authority(""))
    scheme, _, rest = text.lower().partition("://")
    authority = parse_authority(rest)
    if not authority or not _SCHEME.fullmatch(scheme):
        return None
    if authority.port == _DEFAULT_PORTS.get(scheme):
        authority = Authority(authority.host)
    return Origin(scheme, authority)


def listens_on_loopback(settings: ServerSettings) -> bool:
    address = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM)[0][4][0]
    return _is_loopback(str(address))


class OriginPolicy:
    """A private server, one on loopback without a key, serves only its own machine's programs.

    The flags add to that. Any other server serves everybody, and the flags narrow it.
    """

    def __init__(self, settings: ServerSettings) -> None:
        on_loopback = listens_on_loopback(settings)
        self._private = on_loopback and not settings.api_key
        self._loopback_name = settings.host.lower() if on_loopback else "localhost"
        unlisted = () if self._private else (ANY,)
        self._origins = frozenset(settings.allowed_origins or unlisted)
        self._hosts = frozenset(settings.allowed_hosts or unlisted)

    @property
    def allows_any_origin(self) -> bool:
        return ANY in self._origins

    def refusal(self, host: str | None, origin: str | None) -> ApiError | None:
        """Names all that is missing at once, since a proxy often needs both flags."""
        problems = {}
        if host is not None and not self._allows_host(host):
            problems["host_not_allowed"] = _host_advice(host)
        if origin is not None and not self._allows_origin(origin, host or ""):
            problems["origin_not_allowed"] = _origin_advice(origin)
        return ApiError(403, " ".join(problems.values()), code=min(problems)) if problems else None

    def _allows_host(self, text: str) -> bool:
        if ANY in self._hosts:
            return True
        if not (authority := parse_authority(text)):
            return False
        if authority.host in self._hosts or self._is_local(authority):
            return True
        # Health probes and routers call by address, and an address cannot be rebound.
        return not self._private and _address(authority.host) is not None

    def _allows_origin(self, text: str, host: str) -> bool:
        origin = parse_origin(text)
        if self.allows_any_origin or str(origin or text) in self._origins:
            return True
        if not origin:
            return False
        if self._private:
            return origin.scheme in _DESKTOP_SCHEMES or self._is_local(origin.authority)
        # Of the pages on loopback, a narrowed server serves only its own.
        return self._is_local(origin.authority) and origin.authority == parse_authority(host)

    def _is_local(self, authority: Authority) -> bool:
        return authority.host == self._loopback_name or _is_loopback(authority.host)


class OriginMiddleware:
    """Refuses outright, since browsers send simple requests and open WebSockets without asking."""

    def __init__(self, app: ASGIApp, policy: OriginPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        refusal = self._policy.refusal(headers.get("host"), headers.get("origin"))
        await (logged_response(refusal) if refusal else self._app)(scope, receive, send)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    # Browsers resolve these names themselves, so no DNS server can move them.
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def _host_advice(text: str) -> str:
    if not (authority := parse_authority(text)):
        return "The Host header is not a host name, so --allowed-hosts cannot admit it."
    return (
        f"This server does not answer to the name {authority.host}. "
        f"If that name is yours, start it with --allowed-hosts {authority.host}."
    )


def _origin_advice(text: str) -> str:
    if text == OPAQUE:
        return (
            "A page opened from a file or in a sandboxed frame may not call this server. Serve it "
            "from localhost: --allowed-origins null would admit it, but also every web site."
        )
    if not (origin := parse_origin(text)):
        return "The Origin header is not an origin, so --allowed-origins cannot admit it."
    return (
        f"Pages from {origin} may not call this server. "
        f"If you trust them, start it with --allowed-origins {origin}."
    )
