"""Checks one address: admits its engine to a pool, polls it, and takes it out again."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import zmq.asyncio

from shunter.protocols.server_info import Description
from shunter.router.metrics import Metrics
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.routing.backend import Backend
from shunter.router.routing.hashers import HasherFactory, TokenizerStatus
from shunter.router.routing.index import CacheView
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import Keyspace
from shunter.router.routing.subscriber import EventSubscriber
from shunter.router.routing.vllm_cache import VllmCache
from shunter.router.settings import RouterSettings

_ASSUMED_BLOCKS = 4096
"""The cache of an engine that does not say."""
_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class HealthChecker:
    probe: Probe
    settings: RouterSettings
    pool_for: Callable[[str], BackendPool]
    hashers: HasherFactory
    sockets: zmq.asyncio.Context
    metrics: Metrics

    model: str | None = None
    entry: dict[str, Any] = field(default_factory=dict)
    """The model, as the engine lists it."""
    backend: Backend | None = None
    """The latest to join. It may have left, and still be finishing requests."""
    problem: str | None = "not checked yet"
    """Why it takes no requests."""
    tokenizer_status: TokenizerStatus = "unchecked"
    checked: asyncio.Event = field(default_factory=asyncio.Event)
    _next_generation: float = 0.0

    async def run(self) -> None:
        while True:
            try:
                await self._serve()
            except TimeoutError:
                self._fail(f"no answer in {self.settings.health_timeout:g} seconds")
                if self.backend:
                    self.backend.abort_requests()
            except (aiohttp.ClientError, UnhealthyError) as error:
                self._fail(str(error) or type(error).__name__)
            except Exception as error:  # A checker that ended would strand its engine for good.
                if repr(error) != self.problem:
                    log.exception("Checking %s failed", self.probe.target.url)
                self._fail(repr(error))
            await asyncio.sleep(min(_RETRY_SECONDS, self.settings.poll_interval))

    def status(self) -> dict[str, Any]:
        backend = None if self.problem else self.backend
        return {
            "url": self.probe.target.url,
            "model": self.model,
            "healthy": backend is not None,
            "problem": self.problem,
            "tokenizer": self.tokenizer_status,
            "system_fingerprint": backend and backend.fingerprint,
            "fingerprint_mismatch": bool(backend and backend.mismatched),
            "index": backend and ("events" if backend.event_keyspace else "history"),
            "indexed_blocks": len(backend.cache) if backend else 0,
            "requests": backend.load if backend else 0,
        }

    async def _serve(self) -> None:
        """One life of the engine. It ends by raising."""
        probe = self.probe
        await probe.require_health()
        description = await probe.description()
        model = await self._identify()
        await self._check_generation(model)
        # A LoRA adapter is listed as a model with a parent, whose tokenizer it has.
        parent = str(self.entry.get("parent") or "")
        self.tokenizer_status, hasher = await self.hashers.create(
            probe, parent or model, description
        )
        source = await probe.event_source()
        load, blocks = await probe.gauges()

        pool = self.pool_for(model)
        pool.is_adapter |= bool(parent)
        vllm_cache = VllmCache(model if parent else None) if source and not description else None
        cache = CacheView(pool.index, blocks or _ASSUMED_BLOCKS, vllm_cache)
        backend = self.backend = Backend(probe.target.url, cache, probe.target.host, hasher)
        backend.external_requests = load
        if description:
            backend.fingerprint = description.system_fingerprint
            backend.batch = description.max_num_seqs
            backend.has_default_seed = "seed" in description.rendering.profile.sampling
        pool.add(backend)
        keyspace = Keyspace.SHUNTER if description else Keyspace.TOKENS
        subscription = source and asyncio.create_task(
            EventSubscriber(self.sockets, source, keyspace, backend, self.metrics).run()
        )
        self.problem = None
        self.checked.set()
        knowledge = "its KV events" if source else "our own history, as it publishes no KV events"
        log.info("%s joined %r; its cache is known from %s", backend.url, model, knowledge)
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(backend.suspect.wait(), self.settings.poll_interval)
                await self._poll(backend, description, model)
        finally:
            pool.remove(backend)
            if subscription:
                subscription.cancel()
                await asyncio.wait([subscription])

    async def _identify(self) -> str:
        entries = await self.probe.models()
        model = self.probe.target.model or (entries[0]["id"] if entries else None)
        if model is None:
            raise UnhealthyError("it lists no model: name one with --static-models")
        named = [each for each in entries if each["id"] == model]
        self.model, self.entry = model, (named or entries or [{}])[0]
        return model

    async def _poll(self, backend: Backend, description: Description | None, model: str) -> None:
        await self.probe.require_health()
        if description and await self.probe.description() != description:
            raise UnhealthyError("it has restarted, or replaced its adapter")
        await self._check_generation(model)
        ours = backend.in_flight
        load, _ = await self.probe.gauges()
        backend.external_requests = max(0, load - max(ours, backend.in_flight))
        backend.suspect.clear()

    async def _check_generation(self, model: str) -> None:
        if self.probe.target.model_type and time.monotonic() >= self._next_generation:
            try:
                await self.probe.require_generation(self.probe.target.model_type, model)
            except TimeoutError:
                # It may only be busy, so the requests that it has are left to finish.
                raise UnhealthyError("a health check by generating timed out") from None
            self._next_generation = time.monotonic() + self.settings.generation_interval

    def _fail(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s is out: %s", self.probe.target.url, problem)
        self.problem = problem
        self.checked.set()
