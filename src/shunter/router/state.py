"""What relaying needs of a router, however that comes by its back ends."""

import aiohttp

from shunter.router.metrics import Metrics
from shunter.router.settings import DynamicConfig, RouterSettings

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 4
"""Under the five after which vLLM and llama-server close a connection, perhaps as we reuse it."""


class RouterState:
    http: aiohttp.ClientSession

    def __init__(self, settings: RouterSettings, config: DynamicConfig) -> None:
        self.settings = settings
        self.config = config
        self.closing = False
        self.metrics = Metrics()
        self.replayed_ids: dict[object, dict[str, str]] = {}
        """For each stream that has failed over, its ids there, by those that the client knows."""

    def connect(self) -> None:
        """On the event loop. The caller closes `http`."""
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept-encoding", "user-agent"],
        )
