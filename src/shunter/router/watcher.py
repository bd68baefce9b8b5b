"""Looks after one address: admits its engine to a pool, polls it, and takes it out again."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import zmq.asyncio

from shunter.router.backend import Backend
from shunter.router.events import Follower
from shunter.router.index import CacheView
from shunter.router.metrics import Metrics
from shunter.router.mirror import Mirror
from shunter.router.pool import Pool
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.readers import Readers, Verdict
from shunter.router.reading import Keyspace
from shunter.router.settings import RouterSettings
from shunter.server.description import Description

_ASSUMED_BLOCKS = 4096
"""The cache of an engine that does not say."""
_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Watcher:
    def __init__(
        self,
        probe: Probe,
        settings: RouterSettings,
        pool_for: Callable[[str], Pool],
        readers: Readers,
        sockets: zmq.asyncio.Context,
        metrics: Metrics,
    ) -> None:
        self.target = probe.target
        self.model = self.target.model
        self.backend: Backend | None = None
        """The latest to join. It may have left, and still be finishing requests."""
        self.problem: str | None = "not checked yet"
        """Why it takes no requests."""
        self.verdict: Verdict = "unchecked"
        self.entry: dict[str, Any] = {}
        """Its model, as it lists it."""
        self.checked = asyncio.Event()

        self._probe = probe
        self._settings = settings
        self._pool_for = pool_for
        self._readers = readers
        self._sockets = sockets
        self._metrics = metrics
        self._next_trial = 0.0

    async def run(self) -> None:
        while True:
            try:
                await self._serve()
            except TimeoutError:
                self._fail(f"no answer in {self._settings.health_timeout:g} seconds")
                if self.backend:
                    self.backend.blow_fuses()
            except (aiohttp.ClientError, UnhealthyError) as error:
                self._fail(str(error) or type(error).__name__)
            except Exception as error:  # A watcher that ended would strand its engine for good.
                if repr(error) != self.problem:
                    log.exception("Checking %s failed", self.target.url)
                self._fail(repr(error))
            await asyncio.sleep(min(_RETRY_SECONDS, self._settings.poll_interval))

    def status(self) -> dict[str, Any]:
        backend = None if self.problem else self.backend
        return {
            "url": self.target.url,
            "model": self.model,
            "healthy": backend is not None,
            "problem": self.problem,
            "tokenizer": self.verdict,
            "system_fingerprint": backend and backend.fingerprint,
            "fingerprint_mismatch": bool(backend and backend.mismatched),
            "index": backend and ("events" if backend.reports else "history"),
            "indexed_blocks": len(backend.cache) if backend else 0,
            "requests": backend.load if backend else 0,
        }

    async def _serve(self) -> None:
        """One life of the engine. It ends by raising."""
        probe = self._probe
        await probe.require_health()
        description = await probe.description()
        model = await self._identify()
        await self._run_trial(model)
        self.verdict, reader = await self._readers.admit(probe, model, description)
        source = await probe.event_source(Keyspace.SHUNTER if description else Keyspace.TOKENS)
        load, blocks = await probe.gauges()

        pool = self._pool_for(model)
        # vLLM lists a LoRA adapter as a model with a parent.
        adapter = model if self.entry.get("parent") else None
        mirror = Mirror(adapter) if source and not description else None
        cache = CacheView(pool.index, blocks or _ASSUMED_BLOCKS, mirror)
        backend = self.backend = Backend(
            self.target.url, cache, self.target.host, reader, others=load
        )
        if description:
            backend.fingerprint = description.system_fingerprint
            backend.batch = description.max_num_seqs
        pool.add(backend)
        following = source and asyncio.create_task(
            Follower(self._sockets, source, backend, self._metrics).run()
        )
        self.problem = None
        self.checked.set()
        knowledge = "its KV events" if source else "our own history, as it publishes no KV events"
        log.info("%s joined %r; its cache is known from %s", backend.url, model, knowledge)
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(backend.doubt.wait(), self._settings.poll_interval)
                await self._poll(backend, description, model)
        finally:
            pool.remove(backend)
            if following:
                following.cancel()
                await asyncio.wait([following])

    async def _identify(self) -> str:
        entries = await self._probe.models()
        model = self.target.model or (entries[0]["id"] if entries else None)
        if model is None:
            raise UnhealthyError("it lists no model: name one with --static-models")
        listed = next(
            (each for each in entries if each["id"] == model), entries[0] if entries else {}
        )
        self.model, self.entry = model, listed
        return model

    async def _poll(self, backend: Backend, description: Description | None, model: str) -> None:
        await self._probe.require_health()
        if description and await self._probe.description() != description:
            raise UnhealthyError("it has restarted")
        await self._run_trial(model)
        ours = backend.flights
        load, _ = await self._probe.gauges()
        backend.others = max(0, load - max(ours, backend.flights))
        backend.doubt.clear()

    async def _run_trial(self, model: str) -> None:
        if self.target.trial and time.monotonic() >= self._next_trial:
            try:
                await self._probe.require_generation(self.target.trial, model)
            except TimeoutError:
                # It may only be busy, so the requests that it has are left to finish.
                raise UnhealthyError("a trial generation timed out") from None
            self._next_trial = time.monotonic() + self._settings.trial_interval

    def _fail(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s is out: %s", self.target.url, problem)
        self.problem = problem
        self.checked.set()
