"""Every back end that the router knows, kept in step with discovery."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import zmq
import zmq.asyncio

from shunter.errors import OverloadedError, ShunterError
from shunter.router.discovery import Discovery
from shunter.router.metrics import Metrics
from shunter.router.pool import Pool
from shunter.router.probe import Probe
from shunter.router.readers import Readers
from shunter.router.replay import Replay
from shunter.router.settings import Layout, RouterSettings, Target
from shunter.router.watcher import Watcher
from shunter.server.errors import ApiError

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 4
"""Under the five after which vLLM and llama-server close a connection, perhaps as we reuse it."""
_FIRST_CHECK_SECONDS = 2

log = logging.getLogger(__name__)


class Fleet:
    http: aiohttp.ClientSession

    def __init__(self, settings: RouterSettings, discovery: Discovery) -> None:
        """Loads `--tokenizer`, so that a bad one stops the start."""
        self.settings = settings
        self.layout = Layout()
        self.problem: str | None = None
        """Why the layout is not the latest."""
        self.closing = False
        self.metrics = Metrics()
        self.pools: dict[str, Pool] = {}
        """Replaced, never changed, since the threads that tokenise look at it."""
        self.watchers: dict[Target, Watcher] = {}
        self.replays: set[Replay] = set()
        """Of the streams that are running on a second engine, under other ids."""
        self._discovery = discovery
        self._readers = Readers(settings.tokenizer)
        self._tasks: dict[Target, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Engines that are up have joined by the time that it is entered."""
        self._sockets = zmq.asyncio.Context()
        self._sockets.set(zmq.MAX_SOCKETS, self._sockets.get(zmq.SOCKET_LIMIT))
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept-encoding", "user-agent"],
        )
        await self._refresh()
        refreshing = asyncio.create_task(self._keep_refreshing())
        try:
            await self._first_checks()
            yield
        finally:
            for task in (tasks := [refreshing, *self._tasks.values()]):
                task.cancel()
            await asyncio.wait(tasks)
            await self.http.close()
            self._sockets.destroy(0)

    def abort(self) -> None:
        """Ends every request with an error."""
        self.closing = True
        for watcher in self.watchers.values():
            if watcher.backend:
                watcher.backend.blow_fuses()

    def pool(self, model: object) -> Pool:
        """A request may leave its model out if there is only one."""
        pools = self.pools
        if model is None and len(pools) == 1:
            return next(iter(pools.values()))
        if isinstance(model, str) and (pool := pools.get(self.layout.aliases.get(model, model))):
            return pool
        if not pools:
            raise OverloadedError("No back end has joined the router yet. Try again shortly.")
        message = f"There is no such model. The router has {', '.join(pools)}."
        raise ApiError(404, message, kind="not_found_error", param="model", code="model_not_found")

    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models`, aliases included."""
        listed = {
            watcher.model: watcher.entry for watcher in self.watchers.values() if watcher.entry
        }
        meanings = {model: model for model in self.pools} | dict(self.layout.aliases)
        return {
            name: {"object": "model", "owned_by": "shunter", "created": 0}
            | listed.get(model, {})
            | {"id": name}
            for name, model in meanings.items()
            if model in self.pools
        }

    async def _first_checks(self) -> None:
        checks = (watcher.checked.wait() for watcher in self.watchers.values())
        try:
            await asyncio.wait_for(asyncio.gather(*checks), _FIRST_CHECK_SECONDS)
        except TimeoutError:
            log.info("Some back ends are still being checked")

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(self.settings.poll_interval)
            await self._refresh()

    async def _refresh(self) -> None:
        try:
            self.layout = await self._discovery()
        except ShunterError as error:
            if str(error) != self.problem:
                log.error("The back ends stay as they were: %s", error)
            self.problem = str(error)
            return
        self.problem = None
        wanted = dict.fromkeys(self.layout.targets)
        for target in self.watchers.keys() - wanted.keys():
            await self._dismiss(target)
        for target in wanted:
            if target not in self.watchers:
                self._watch(target)
        served = {watcher.model for watcher in self.watchers.values()}
        self.pools = {model: pool for model, pool in self.pools.items() if model in served}

    def _watch(self, target: Target) -> None:
        if target.model:
            self._pool_for(target.model)
        probe = Probe(self.http, target, self.settings)
        watcher = Watcher(
            probe, self.settings, self._pool_for, self._readers, self._sockets, self.metrics
        )
        self.watchers[target] = watcher
        self._tasks[target] = asyncio.create_task(watcher.run())

    async def _dismiss(self, target: Target) -> None:
        """Requests that are on it run to their ends."""
        del self.watchers[target]
        task = self._tasks.pop(target)
        task.cancel()
        await asyncio.wait([task])
        self.metrics.forget(target.url)
        log.info("%s is no longer a back end", target.url)

    def _pool_for(self, model: str) -> Pool:
        if model not in self.pools:
            self.pools = {**self.pools, model: Pool(model)}
        return self.pools[model]
