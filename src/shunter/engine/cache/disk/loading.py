"""Brings a waiting sequence's prefix from disk into the cache in memory, between steps."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait

from shunter.backends.base import Program
from shunter.engine.cache.disk.store import Entry, Store
from shunter.engine.cache.manager import CachingManager
from shunter.engine.sequence import Sequence
from shunter.plan import StateKind

READ_AHEAD_BYTES = 32 << 20
TURN_SECONDS = 0.02
"""The longest that a load goes on before the engine does something else."""
STALL_SECONDS = 10.0
"""A disk that takes longer for one answer is not waited for. One that spins up is quicker."""

Place = tuple[StateKind, int]
"""A kind of state, and a block's position in its sequence."""


class Load:
    """It holds no block. What it has read is cached like any prefix, and can be evicted again."""

    def __init__(
        self,
        sequence: Sequence,
        keys: list[bytes],
        store: Store,
        program: Program,
        managers: Mapping[StateKind, CachingManager],
    ) -> None:
        self.sequence = sequence
        self.stored: set[Place] = set()
        """What the disk has of its prefix."""
        self.read_bytes = 0
        self._keys = keys
        self._store = store
        self._program = program
        self._managers = managers
        self._finding = store.find(sequence.request.scope, keys)
        self._reading: dict[Place, Future[memoryview | None]] = {}
        self._awaited: object = None
        self._awaited_since = 0.0
        wait([self._finding], TURN_SECONDS)  # Most sequences then miss no step.

    def advance(self, alone: bool) -> bool:
        """True once the disk has nothing to add. It waits for the disk only if it is `alone`."""
        end = time.monotonic() + TURN_SECONDS
        if not wait([self._finding], TURN_SECONDS * alone).done:
            return self._stalled(self._finding)
        self.stored = self._finding.result()
        if not (missing := self._missing(count := self._longest())):
            return True
        for manager in self._managers.values():
            if not manager.make_room([self._keys[index] for index in manager.needed(count)]):
                return alone  # Running sequences will free their blocks.
        self._reading = {place: self._reading[place] for place in missing if place in self._reading}
        unasked = deque(place for place in missing if place not in self._reading)
        for place in missing:
            self._read_ahead(unasked, place)
            if not wait([self._reading[place]], TURN_SECONDS * alone).done:
                return self._stalled(self._reading[place])
            if not self._restore(*place, self._reading.pop(place).result()):
                return False
            if time.monotonic() > end and place != missing[-1]:
                return False
        return True

    def _stalled(self, answer: object) -> bool:
        if answer is not self._awaited:
            self._awaited, self._awaited_since = answer, time.monotonic()
        return time.monotonic() - self._awaited_since > STALL_SECONDS

    def _longest(self) -> int:
        """The longest hit that memory and the disk allow together."""

        def has(kind: StateKind, index: int) -> bool:
            return (kind, index) in self.stored or self._in_memory(kind, index)

        blocks = range(len(self._keys))
        found = next((index for index in blocks if not has(StateKind.FULL, index)), len(blocks))
        others = [(k, m) for k, m in self._managers.items() if k is not StateKind.FULL]
        for count in range(found, 0, -1):
            if all(has(kind, i) for kind, manager in others for i in manager.needed(count)):
                return count
        return 0

    def _missing(self, count: int) -> list[Place]:
        places = ((kind, i) for kind, each in self._managers.items() for i in each.needed(count))
        return [place for place in places if not self._in_memory(*place)]

    def _in_memory(self, kind: StateKind, index: int) -> bool:
        return self._managers[kind].locate(self._keys[index]) is not None

    def _read_ahead(self, unasked: deque[Place], wanted: Place) -> None:
        sizes, scope = self._store.sizes, self.sequence.request.scope
        ahead = sum(sizes[kind] for kind, _ in self._reading)
        while unasked and (ahead < READ_AHEAD_BYTES or wanted not in self._reading):
            kind, index = place = unasked.popleft()
            self._reading[place] = self._store.read(Entry(scope, kind, self._keys[index]))
            ahead += sizes[kind]

    def _restore(self, kind: StateKind, index: int, state: memoryview | None) -> bool:
        if state is None:  # What follows is computed, and written again in case it is damaged too.
            self.stored -= {(kind, later) for later in range(index, len(self._keys))}
            return False
        self._program.write_state(kind, self._managers[kind].restore(self._keys[index]), state)
        self.read_bytes += len(state)
        self._store.give_back(kind, state)
        return True
