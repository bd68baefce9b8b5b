"""Keeps one back end's part of the index in step with the KV events that it publishes."""

import logging
import struct
from collections.abc import Iterable
from dataclasses import dataclass

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from shunter.kv_events import wire
from shunter.router.metrics import Metrics
from shunter.router.probe import EventSource
from shunter.router.routing.backend import Backend
from shunter.router.routing.prompts import Keyspace

_QUIET_MS = 5000
"""A lost last message leaves no gap to notice, so after a silence this long we ask."""
_REPLAY_TIMEOUT_MS = 2000

log = logging.getLogger(__name__)


@dataclass(slots=True)
class EventSubscriber:
    """Applies each message once and in order. What it cannot account for, it forgets."""

    context: zmq.asyncio.Context
    source: EventSource
    keyspace: Keyspace
    backend: Backend
    metrics: Metrics
    _expected: int = 0
    _warned: bool = False

    async def run(self) -> None:
        try:
            await self._follow()
        except zmq.ZMQError as error:
            self.backend.event_keyspace = None
            log.warning("The KV events of %s cannot be followed: %s", self.backend.url, error)

    async def _follow(self) -> None:
        with self._socket(zmq.SUB) as live:
            link = live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            poller = zmq.asyncio.Poller()
            poller.register(live, zmq.POLLIN)
            poller.register(link, zmq.POLLIN)
            live.subscribe(b"")
            live.connect(self.source.endpoint)
            try:
                while True:
                    ready = dict(await poller.poll(_QUIET_MS))
                    if live in ready:
                        await self._receive(await live.recv_multipart())
                    elif link in ready:
                        change = parse_monitor_message(await link.recv_multipart())["event"]
                        await self._relink(connected=change == zmq.EVENT_HANDSHAKE_SUCCEEDED)
                    elif self.backend.event_keyspace:
                        await self._replay()
            finally:
                live.disable_monitor()
                link.close(0)

    async def _relink(self, *, connected: bool) -> None:
        """The engine may have restarted, and its numbers with it, so nothing earlier counts."""
        self._expected = 0
        self.backend.cache.clear()
        self.backend.event_keyspace = self.keyspace if connected else None
        if connected:
            self.metrics.resyncs.labels(self.backend.url, "connected").inc()
            await self._replay()

    async def _receive(self, frames: list[bytes]) -> None:
        if (number := self._number(frames)) is None:
            return
        if number > self._expected:
            self.metrics.resyncs.labels(self.backend.url, "gap").inc()
            await self._replay()
        self._accept(number, frames[-1])

    async def _replay(self) -> None:
        if not self.source.replay_endpoint:
            return
        # A new socket each time, so that the rest of an abandoned replay cannot be misread.
        with self._socket(zmq.DEALER) as socket:
            socket.connect(self.source.replay_endpoint)
            await socket.send_multipart([b"", wire.SEQUENCE_NUMBER.pack(self._expected)])
            while await socket.poll(_REPLAY_TIMEOUT_MS):
                frames = await socket.recv_multipart()
                number = self._number(frames)
                if number is None or number == wire.END_OF_REPLAY:
                    return
                self._accept(number, frames[-1])

    def _number(self, frames: list[bytes]) -> int | None:
        """Some publishers leave the topic out of replays, so frames are counted from the end."""
        try:
            return int(*wire.SEQUENCE_NUMBER.unpack(frames[-2]))
        except (IndexError, struct.error):
            self._distrust("a message must have a sequence number of 8 bytes")
            return None

    def _accept(self, number: int, payload: bytes) -> None:
        if number < self._expected:
            return
        if number > self._expected:
            self.backend.cache.clear()
        self._expected = number + 1
        try:
            self._apply(wire.decode(payload))
        except (wire.MalformedEventsError, RecursionError) as error:
            self._distrust(str(error))
        else:
            self.backend.event_keyspace = self.keyspace

    def _apply(self, events: Iterable[wire.Event]) -> None:
        cache = self.backend.cache
        if cache.vllm_cache is not None:
            cache.vllm_cache.apply(events, cache.limit)
            return
        for event in events:
            match event:
                case wire.BlockStored(hashes):
                    cache.store([wire.as_int(each) for each in hashes])
                case wire.BlockRemoved(hashes):
                    cache.evict(map(wire.as_int, hashes))
                case wire.AllBlocksCleared():
                    cache.clear()

    def _distrust(self, reason: str) -> None:
        """An eviction may have been missed. History stands in until a message can be read."""
        self.metrics.malformed_events.labels(self.backend.url).inc()
        if self.backend.event_keyspace:
            self.backend.cache.clear()
            self.backend.event_keyspace = None
        if not self._warned:
            self._warned = True
            log.warning("%s sends KV events that cannot be read: %s", self.backend.url, reason)

    def _socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self.context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, "[" in self.source.endpoint)
        socket.setsockopt(zmq.MAXMSGSIZE, wire.MAX_MESSAGE_BYTES)
        return socket
