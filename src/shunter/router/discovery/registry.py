"""Every back end that the router knows, kept in step with discovery."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import zmq.asyncio

from shunter.errors import OverloadedError, ShunterError
from shunter.http.errors import ApiError
from shunter.router.discovery.health import HealthChecker
from shunter.router.probe import Probe
from shunter.router.routing.hashers import HasherFactory
from shunter.router.routing.pool import BackendPool
from shunter.router.settings import DynamicConfig, RouterSettings, Target
from shunter.router.state import RouterState

_FIRST_CHECK_SECONDS = 2

Discovery = Callable[[], Awaitable[DynamicConfig]]
"""Asked again and again. If it raises `ShunterError`, its last answer stands."""

log = logging.getLogger(__name__)


class BackendRegistry(RouterState):
    def __init__(self, settings: RouterSettings, discovery: Discovery) -> None:
        """Loads `--tokenizer`, so that a bad one stops the start."""
        super().__init__(settings, DynamicConfig())
        self.problem: str | None = None
        """Why the config is not the latest."""
        self.pools: dict[str, BackendPool] = {}
        """Replaced, never changed, since the threads that tokenise look at it."""
        self.checkers: dict[Target, HealthChecker] = {}
        self._discovery = discovery
        self._hashers = HasherFactory(settings.tokenizer)
        self._tasks: dict[Target, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Engines that are up have joined by the time that it is entered."""
        self._sockets = zmq.asyncio.Context()
        self._sockets.set(zmq.MAX_SOCKETS, self._sockets.get(zmq.SOCKET_LIMIT))
        self.connect()
        await self._refresh()
        refreshing = asyncio.create_task(self._keep_refreshing())
        try:
            with suppress(TimeoutError):  # An engine that is slow to answer joins later.
                checks = (checker.checked.wait() for checker in self.checkers.values())
                await asyncio.wait_for(asyncio.gather(*checks), _FIRST_CHECK_SECONDS)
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
        for checker in self.checkers.values():
            if checker.backend:
                checker.backend.abort_requests()

    def pool(self, model: object) -> BackendPool:
        """A request may leave its model out if there is only one."""
        pools = self.pools
        if model is None and len(pools) == 1:
            return next(iter(pools.values()))
        if isinstance(model, str) and (pool := pools.get(self.config.aliases.get(model, model))):
            return pool
        if not pools:
            raise OverloadedError("No back end has joined the router yet. Try again shortly.")
        message = f"There is no such model. The router has {', '.join(pools)}."
        raise ApiError(404, message, kind="not_found_error", param="model", code="model_not_found")

    def statuses(self) -> list[dict[str, Any]]:
        """The entries of `/engines`."""
        return [checker.status() for checker in self.checkers.values()]

    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models`, aliases included."""
        listed = {each.model: each.entry for each in self.checkers.values() if each.entry}
        meanings = {model: model for model in self.pools} | dict(self.config.aliases)
        return {
            name: {"object": "model", "owned_by": "shunter", "created": 0}
            | listed.get(model, {})
            | {"id": name}
            for name, model in meanings.items()
            if model in self.pools
        }

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(self.settings.poll_interval)
            await self._refresh()

    async def _refresh(self) -> None:
        try:
            self.config = await self._discovery()
        except ShunterError as error:
            if str(error) != self.problem:
                log.error("The back ends stay as they were: %s", error)
            self.problem = str(error)
            return
        self.problem = None
        for target in self.checkers.keys() - self.config.targets:
            await self._remove(target)
        for target in self.config.targets:
            if target not in self.checkers:
                self._add(target)
        served = {checker.model for checker in self.checkers.values()}
        self.pools = {model: pool for model, pool in self.pools.items() if model in served}

    def _add(self, target: Target) -> None:
        if target.model:
            self._pool_for(target.model)
        probe = Probe(self.http, target, self.settings)
        shared = self.settings, self._pool_for, self._hashers, self._sockets, self.metrics
        checker = self.checkers[target] = HealthChecker(probe, *shared, model=target.model)
        self._tasks[target] = asyncio.create_task(checker.run())

    async def _remove(self, target: Target) -> None:
        """Requests that are on it run to their ends."""
        del self.checkers[target]
        task = self._tasks.pop(target)
        task.cancel()
        await asyncio.wait([task])
        self.metrics.forget(target.url)
        log.info("%s is no longer a back end", target.url)

    def _pool_for(self, model: str) -> BackendPool:
        if model not in self.pools:
            self.pools = {**self.pools, model: BackendPool(model)}
        return self.pools[model]
