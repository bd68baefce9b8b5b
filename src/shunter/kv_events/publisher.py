"""Sends an engine's cache events as they happen, and again to whoever missed some."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import zmq

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from shunter.errors import ShunterError
from shunter.kv_events import wire
from shunter.kv_events.config import EventsConfig

_MAX_INBOUND_BYTES = 1024
"""Peers send only topics and sequence numbers."""


class Publisher:
    """A replay from before the buffer's start is answered with a snapshot of the whole cache.

    The snapshot is one ordinary message, numbered as the newest, that clears and then stores.
    """

    def __init__(self, config: EventsConfig) -> None:
        self._topic = config.topic.encode()
        self._lock = threading.Lock()
        """Guards the next three, which the engine's thread writes and the replay thread reads."""
        self._next_number = 0
        self._recent: deque[list[bytes]] = deque(maxlen=config.buffer_steps)
        self._blocks: dict[int, BlocksStored] = {}

        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, _MAX_INBOUND_BYTES)
        self._live = self._context.socket(zmq.PUB)
        self._live.setsockopt(zmq.SNDHWM, config.hwm)
        replays = self._context.socket(zmq.ROUTER)
        replays.setsockopt(zmq.SNDHWM, 2 * (config.buffer_steps + 1))
        try:
            endpoint = _attach(self._live, config.endpoint, bind=_is_local(config.endpoint))
            replay = config.replay_endpoint and _attach(replays, config.replay_endpoint, bind=True)
        except ShunterError:
            self._context.destroy()
            raise
        self.config = config.model_copy(update={"endpoint": endpoint, "replay_endpoint": replay})
        """With the ports that were chosen."""
        threading.Thread(
            target=self._serve_replays, args=[replays], name="shunter-replays", daemon=True
        ).start()

    def publish(self, events: Sequence[CacheEvent]) -> None:
        """A `CacheListener`. It never waits for a subscriber."""
        payload = wire.encode(events)
        with self._lock:
            if self._live.closed:
                return
            self._recent.append([wire.SEQUENCE_NUMBER.pack(self._next_number), payload])
            self._live.send_multipart([self._topic, *self._recent[-1]])
            self._next_number += 1
            for event in events:
                self._track(event)

    def close(self) -> None:
        with self._lock:
            self._live.close()
        self._context.term()

    def _track(self, event: CacheEvent) -> None:
        match event:
            case BlocksStored(hashes, parent, tokens, adapter):
                for index, block in enumerate(hashes):
                    own = tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
                    self._blocks[block] = BlocksStored([block], parent, own, adapter)
                    parent = block
            case BlocksRemoved(hashes):
                for block in hashes:
                    self._blocks.pop(block, None)
            case CacheCleared():
                self._blocks.clear()

    def _serve_replays(self, socket: zmq.Socket[bytes]) -> None:
        end = wire.SEQUENCE_NUMBER.pack(wire.END_OF_REPLAY)
        with socket, suppress(zmq.ContextTerminated):
            while True:
                peer, *_, first = socket.recv_multipart()
                if len(first) == wire.SEQUENCE_NUMBER.size:
                    for frames in self._since(*wire.SEQUENCE_NUMBER.unpack(first)):
                        socket.send_multipart([peer, b"", self._topic, *frames])
                    socket.send_multipart([peer, b"", b"", end, b""])

    def _since(self, first: int) -> list[list[bytes]]:
        with self._lock:
            oldest = self._next_number - len(self._recent)
            if first >= oldest or not self._recent:
                return list(self._recent)[max(0, first - oldest) :]
            newest, blocks = self._recent[-1][0], list(self._blocks.values())
        return [[newest, wire.encode([CacheCleared(), *blocks])]]


def _is_local(endpoint: str) -> bool:
    return "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")


def _attach(socket: zmq.Socket[bytes], endpoint: str, *, bind: bool) -> str:
    try:
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        (socket.bind if bind else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        raise ShunterError(f"KV events cannot use {endpoint}: {error.strerror}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT) if bind else endpoint
