"""How a server treats its callers."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int | None = None
    """None leaves it to whatever is being served. 0 takes any free port."""
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    """As browsers write them, or `*`. `origins.OriginPolicy` says what is served besides."""
    allowed_hosts: tuple[str, ...] = ()
    """In lower case and without ports, or `*`."""
    public_routes: bool = False
    """`/v1/experts` shows every caller the running requests' tokens and routes."""
    rate_limit: int = 0
    """POST requests a minute from one address. 0 is unlimited."""
    max_pending: int = 0
    """Generation requests queued or running. 0 leaves only the engine's own bound."""
    sse_keep_alive: float = 15
    """Seconds of silence after which a stream gets a comment. 0 sends none."""
    drain_seconds: float = 30
