"""A live engine, and the load that the router has put on it."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from hashlib import blake2b

from shunter.backends.step import BLOCK_SIZE
from shunter.router.routing.hashers import PromptHasher
from shunter.router.routing.index import CacheView
from shunter.router.routing.prompts import HashedPrompt, Keyspace

_SMOOTHING = 0.2
_LEAST_TIMED_TOKENS = 8 * BLOCK_SIZE
"""The wait for fewer says more about overheads than about prefill."""


@dataclass(slots=True, eq=False)
class Backend:
    """Lasts from an engine's joining to its death. A restarted engine is a new one."""

    url: str
    cache: CacheView
    host: str | None = None
    """For the Host header, if the URL's address came from a DNS name."""
    hasher: PromptHasher | None = None
    """Tokenises and hashes prompts as this engine does."""
    fingerprint: str | None = None
    has_default_seed: bool = False
    mismatched: bool = False
    """Its fingerprint is not the commonest among its model's back ends."""
    batch: int = 256
    """The requests that it runs at once."""
    event_keyspace: Keyspace | None = None
    """The keys that its events describe, while they are arriving."""
    suspect: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a request to it breaks. It is then checked at once, and avoided meanwhile."""

    in_flight: int = 0
    external_requests: int = 0
    """The requests that it last reported beyond ours, such as another router's."""
    queued_tokens: int = 0
    """What it has yet to prefill for us."""
    assigned_tokens: int = 0
    """The uncached tokens sent to it so far. Each one evicts an older one."""
    token_seconds: float = 0.0
    """The prefill time of one token, once measured."""
    request_seconds: float = 0.0
    identity: int = field(init=False)
    """A hash of the URL, the same in every router."""
    _timeouts: set[asyncio.Timeout] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.identity = stable_hash(self.url)

    @property
    def load(self) -> int:
        return self.in_flight + self.external_requests

    def addressed(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        return {**headers, "host": self.host} if self.host else headers

    @asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        """A frozen engine breaks no connection, so `abort_requests` raises `TimeoutError` here."""
        async with asyncio.timeout(None) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.remove(timeout)

    def abort_requests(self) -> None:
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)


class InFlightRequest:
    """One request on one back end. It counts as load until it finishes."""

    def __init__(self, backend: Backend, prompt: HashedPrompt, cached_tokens: int) -> None:
        self.backend = backend
        self.prefilling = True
        self._prompt = prompt
        self._uncached = prompt.tokens - cached_tokens
        self._started = time.monotonic()
        backend.in_flight += 1
        backend.assigned_tokens += self._uncached
        backend.queued_tokens += self._uncached
        backend.cache.expect(prompt.keys)
        self.tokens_ahead = backend.queued_tokens
        """To be prefilled before its first token, its own included."""

    def first_token(self) -> None:
        if self.tokens_ahead >= _LEAST_TIMED_TOKENS:
            sample = (time.monotonic() - self._started) / self.tokens_ahead
            self.backend.token_seconds = _smoothed(self.backend.token_seconds, sample)
        self.finish_prefill()

    def finish_prefill(self) -> None:
        if self.prefilling:
            self.prefilling = False
            self.backend.queued_tokens -= self._uncached

    def finish(self, *, accepted: bool) -> None:
        backend = self.backend
        self.finish_prefill()
        backend.in_flight -= 1
        if accepted:
            seconds = time.monotonic() - self._started
            backend.request_seconds = _smoothed(backend.request_seconds, seconds)
            if backend.event_keyspace is not self._prompt.keyspace:
                backend.cache.remember(self._prompt.keys)
        else:
            backend.assigned_tokens -= self._uncached
        backend.cache.release(self._prompt.keys)


def stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _smoothed(mean: float, sample: float) -> float:
    return mean + _SMOOTHING * (sample - mean) if mean else sample
