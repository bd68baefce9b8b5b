"""Keeps one back end's part of the index in step with the KV events that it publishes."""

import logging
from collections.abc import Iterable

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from shunter.engine.reports import CacheCleared
from shunter.kv_events import wire
from shunter.router.backend import Backend
from shunter.router.metrics import Metrics
from shunter.router.probe import EventSource

_QUIET_MS = 5000
"""A lost last message leaves no gap to notice, so after a silence this long we ask."""
_REPLAY_TIMEOUT_MS = 2000

log = logging.getLogger(__name__)


class Follower:
    """Applies each message once and in order. What it cannot account for, it forgets."""

    def __init__(
        self, context: zmq.asyncio.Context, source: EventSource, backend: Backend, metrics: Metrics
    ) -> None:
        self._context = context
        self._source = source
        self._backend = backend
        self._metrics = metrics
        self._expected = 0
        self._readable = True

    async def run(self) -> None:
        try:
            await self._follow()
        except zmq.ZMQError as error:
            self._backend.reports = None
            log.warning("The KV events of %s cannot be followed: %s", self._backend.url, error)

    async def _follow(self) -> None:
        with self._socket(zmq.SUB) as live:
            link = live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            poller = zmq.asyncio.Poller()
            poller.register(live, zmq.POLLIN)
            poller.register(link, zmq.POLLIN)
            live.subscribe(b"")
            live.connect(self._source.endpoint)
            try:
                while True:
                    ready = dict(await poller.poll(_QUIET_MS))
                    if live in ready:
                        await self._receive(await live.recv_multipart())
                    elif link in ready:
                        change = parse_monitor_message(await link.recv_multipart())["event"]
                        await self._relink(connected=change == zmq.EVENT_HANDSHAKE_SUCCEEDED)
                    elif self._backend.reports:
                        await self._replay()
            finally:
                live.disable_monitor()
                link.close(0)

    async def _relink(self, *, connected: bool) -> None:
        """The engine may have restarted, and its numbers with it, so nothing earlier counts."""
        self._expected = 0
        self._backend.cache.clear()
        self._backend.reports = self._source.keyspace if connected else None
        if connected:
            self._metrics.resyncs.labels(self._backend.url, "connected").inc()
            await self._replay()

    async def _receive(self, frames: list[bytes]) -> None:
        if (number := self._number(frames)) is None:
            return
        if number > self._expected:
            self._metrics.resyncs.labels(self._backend.url, "gap").inc()
            await self._replay()
        self._accept(number, frames[-1])

    async def _replay(self) -> None:
        if not self._source.replay_endpoint:
            return
        # A new socket each time, so that the rest of an abandoned replay cannot be misread.
        with self._socket(zmq.DEALER) as socket:
            socket.connect(self._source.replay_endpoint)
            await socket.send_multipart([b"", wire.pack_number(self._expected)])
            while await socket.poll(_REPLAY_TIMEOUT_MS):
                frames = await socket.recv_multipart()
                number = self._number(frames)
                if number is None or number == wire.END_OF_REPLAY:
                    return
                self._accept(number, frames[-1])

    def _number(self, frames: list[bytes]) -> int | None:
        """Some publishers leave the topic out of replays, so frames are counted from the end."""
        try:
            return wire.unpack_number(frames[-2] if len(frames) > 1 else b"")
        except wire.MalformedEventsError as error:
            self._distrust(error)
            return None

    def _accept(self, number: int, payload: bytes) -> None:
        if number < self._expected:
            return
        if number > self._expected:
            self._backend.cache.clear()
        self._expected = number + 1
        try:
            self._apply(wire.decode(payload))
        except wire.MalformedEventsError as error:
            self._distrust(error)
        else:
            self._backend.reports = self._source.keyspace

    def _apply(self, events: Iterable[wire.Event]) -> None:
        cache = self._backend.cache
        if cache.mirror is not None:
            cache.mirror.apply(events, cache.limit)
            return
        for event in events:
            match event:
                case wire.Stored(hashes):
                    cache.store(hashes)
                case wire.Removed(hashes):
                    cache.evict(hashes)
                case CacheCleared():
                    cache.clear()

    def _distrust(self, error: wire.MalformedEventsError) -> None:
        """An eviction may have been missed. History stands in until a message can be read."""
        self._metrics.malformed_events.labels(self._backend.url).inc()
        if self._backend.reports:
            self._backend.cache.clear()
            self._backend.reports = None
        if self._readable:
            self._readable = False
            log.warning("%s sends KV events that cannot be read: %s", self._backend.url, error)

    def _socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, "[" in self._source.endpoint)
        socket.setsockopt(zmq.MAXMSGSIZE, wire.MAX_MESSAGE_BYTES)
        return socket
