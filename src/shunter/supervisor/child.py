"""One life of one model's process: it is described, or else loaded, watched and stopped."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from shunter.errors import EngineError, LoadError
from shunter.router.launch.process import EngineProcess
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.routing.backend import Backend
from shunter.router.routing.index import CacheView
from shunter.router.routing.pool import BackendPool
from shunter.router.settings import Target
from shunter.router.state import RouterState
from shunter.supervisor.description import Description
from shunter.validation import Json

STOP_SECONDS = 60
"""For writing the prefix cache to disk. A child that takes longer is killed."""

log = logging.getLogger(__name__)


class Output:
    """Puts a process's log into ours, under its model's name."""

    def __init__(self, process: EngineProcess, model: str) -> None:
        self.description: Description | None = None
        self._process = process
        self._model = model
        self._last_words = ""
        self.read = asyncio.create_task(self._read())

    async def cause_of_death(self) -> str:
        ending = await self._process.ending()
        await self.read
        return self._last_words if self._process.process.returncode in (1, 2) else ending

    async def _read(self) -> None:
        assert self._process.process.stdout
        async for line in self._process.process.stdout:
            try:
                record: Any = orjson.loads(line)
            except orjson.JSONDecodeError:
                record = None
            match record:
                case {"demand": _}:
                    self.description = Description.model_validate(record)
                case {"time": _, "level": level, "message": message, **fields}:
                    self._log(logging.getLevelNamesMapping()[level], message, fields)
                case _ if text := line.decode(errors="replace").rstrip():
                    self._last_words = text.removeprefix("shunter: ")
                    if self._last_words == text:  # The other kind is logged as the failure.
                        self._log(logging.WARNING, text, {})

    def _log(self, level: int, message: str, fields: Mapping[Any, object]) -> None:
        log.log(level, "%s", message, extra={"fields": {"model": self._model, **fields}})


async def describe(
    process: EngineProcess, model: str, arguments: Sequence[str], nbytes: int
) -> Description:
    """It downloads the model if need be. Raises `LoadError` for one that would not load."""
    output = Output(process, model)
    process.serve(["--describe", f"--memory-mb={nbytes >> 20}", *arguments])
    try:
        cause = await output.cause_of_death()
    finally:
        await process.stop(0)
    if not output.description:
        raise LoadError(cause)
    return output.description


@dataclass(eq=False, slots=True)
class Child:
    router: RouterState
    model: str
    nbytes: int
    """What it was allowed. That counts against the budget until its process is gone."""

    pool: BackendPool = field(init=False)
    serving: bool = False
    stopping: bool = False
    """It has been told to, so its end is no failure."""
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    _stop: asyncio.Task[None] | None = None
    _process: EngineProcess | None = None
    _output: Output = field(init=False)
    _probe: Probe = field(init=False)
    _threads: int = 0

    @property
    def pid(self) -> int | None:
        return self._process.process.pid if self._process else None

    async def load(self, process: EngineProcess, arguments: Sequence[str]) -> None:
        self._process, self._output = process, Output(process, self.model)
        if self.stopping:
            raise LoadError("nobody wants it any more")
        process.serve([f"--memory-mb={self.nbytes >> 20}", *arguments])
        process.limit_threads(self._threads)
        self._probe = Probe(self.router.http, Target(process.url), self.router.settings)
        self.pool = BackendPool(self.model)
        self.pool.add(Backend(process.url, CacheView(self.pool.index, 0, None)))
        try:
            await self.ask("/ready")
        except aiohttp.ClientError:
            raise LoadError(await self._output.cause_of_death()) from None

    async def ask(self, path: str, body: Json | None = None) -> tuple[int, bytes]:
        """On the supervisor's own account. Raises `aiohttp.ClientError` if the child has gone."""
        key = self.router.settings.backend_api_key
        async with self.router.http.request(
            "GET" if body is None else "POST",
            self.pool.backends[0].url + path,
            json=body,
            headers={"authorization": f"Bearer {key}"} if key else {},
        ) as response:
            return response.status, await response.read()

    async def cards(self) -> list[Json]:
        _, listing = await self.ask("/v1/models")
        return list(orjson.loads(listing)["data"])

    async def watch(self) -> None:
        """Raises `EngineError` when it has died, failed or frozen."""
        settings = self.router.settings
        while True:
            await asyncio.wait([self._output.read], timeout=settings.poll_interval)
            if self._output.read.done():
                raise EngineError(await self._output.cause_of_death())
            try:
                with suppress(aiohttp.ClientError):  # It is dying, and will say why.
                    await self._probe.require_health()
            except UnhealthyError:
                raise EngineError("its engine failed, and the log says why") from None
            except TimeoutError:
                raise EngineError(f"it was silent for {settings.health_timeout:g} s") from None

    def limit_threads(self, threads: int) -> None:
        if self._process and threads != self._threads:
            self._process.limit_threads(threads)
        self._threads = threads

    def stop(self) -> None:
        """`load` or `watch` then raises, as its process ends."""
        if self._process and not self.stopping:
            seconds = STOP_SECONDS if self.serving else 0  # One that is loading has no cache.
            self._stop = asyncio.create_task(self._process.stop(seconds))
        self.serving, self.stopping = False, True

    async def close(self) -> None:
        self.serving, self.stopping = False, True
        if self._process:
            await (self._stop or self._process.stop(0))
            self.router.metrics.forget(self._process.url)
