"""Decides what goes to disk and when. Only the engine's thread calls it, between steps."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from shunter.backends.base import Program
from shunter.engine.cache.disk.loading import READ_AHEAD_BYTES, TURN_SECONDS, Load, Place
from shunter.engine.cache.disk.store import Entry, Store
from shunter.engine.cache.manager import CachingManager
from shunter.engine.sequence import Sequence
from shunter.plan import StateKind

WRITE_BEHIND_BYTES = 128 << 20
"""Copies that wait for the disk. A chunk of 512 tokens makes 96 MiB in SmolLM2-1.7B."""
BUFFER_BYTES = WRITE_BEHIND_BYTES + READ_AHEAD_BYTES
MOST_WAITING = 1 << 17
MOST_BATCHES = 64
"""Entries not yet copied, and batches not yet written. Only a hung disk lets so many gather."""


@dataclass(slots=True)
class _Saving:
    """What is known of a running sequence."""

    stored: set[Place]
    admitted: int = field(default_factory=time.time_ns)
    offered: set[Place] = field(default_factory=set)


class _Batch(NamedTuple):
    entries: set[Entry]
    nbytes: int
    written: Future[None]


class DiskTier:
    """An entry waits by its key, and is copied only if the cache in memory still has that key.

    So a block that has been reused is never saved under its old key. Copies are made before the
    next step allocates anything, and an entry is lost only if the disk has fallen behind.
    """

    def __init__(
        self, store: Store, program: Program, managers: Mapping[StateKind, CachingManager]
    ) -> None:
        self._store = store
        self._program = program
        self._managers = managers
        self._load: Load | None = None
        self._running: dict[Sequence, _Saving] = {}
        self._waiting: OrderedDict[Entry, tuple[int, bool]] = OrderedDict()
        """When each was used, and whether it is on disk already."""
        self._writing: deque[_Batch] = deque()
        self._cleared: Future[None] | None = None
        self._purged_at = 0.0
        self._read_bytes = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._writing or self._load)

    def counters(self) -> dict[str, int]:
        """Safe to call from any thread."""
        return {
            "read_bytes": self._read_bytes,
            "written_bytes": self._store.written_bytes,
            "write_errors": self._store.failures,
            "pending_entries": len(self._waiting) + sum(len(b.entries) for b in [*self._writing]),
        }

    def load(self, sequence: Sequence, keys: list[bytes], alone: bool) -> bool:
        """Goes on reading the prefix of the first in the queue. True once there is no more."""
        if self._cleared and not self._cleared.done():
            keys = []
        if not self._load or self._load.sequence is not sequence:
            self._load = Load(sequence, keys, self._store, self._program, self._managers)
        before = self._load.read_bytes
        done = self._load.advance(alone)
        self._read_bytes += self._load.read_bytes - before
        return done

    def admit(self, sequence: Sequence) -> int:
        """Follows a `load` that is done. Returns how many leading blocks the disk has."""
        assert self._load
        stored, self._load = self._load.stored, None
        if not 0 < sequence.started <= self._purged_at:  # It may be back from pre-emption.
            self._running[sequence] = _Saving(stored)
        return sum(kind is StateKind.FULL for kind, _ in stored)

    def save_blocks(self, sequence: Sequence, indices: range) -> None:
        self._offer(sequence, StateKind.FULL, indices)

    def save_state(self, sequence: Sequence, count: int) -> None:
        """All that it takes, beside the full blocks, to resume after `count` of them."""
        for kind, manager in self._managers.items():
            if kind is not StateKind.FULL:
                # One block less too, since a chat template may rewrite the last tokens of a prompt.
                self._offer(sequence, kind, (*manager.needed(count - 1), *manager.needed(count)))

    def release(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)

    def work(self, idle: bool) -> None:
        """Hands waiting entries to the writer. An `idle` engine waits a little for that."""
        if self._load and self._load.sequence.finished:
            self._load = None
        if idle and self._writing:
            wait([self._writing[0].written], TURN_SECONDS)
        while self._writing and self._writing[0].written.done():
            self._writing.popleft()
        room = WRITE_BEHIND_BYTES - sum(batch.nbytes for batch in self._writing)
        writes, nbytes = [], 0
        while self._waiting and nbytes < room and len(self._writing) < MOST_BATCHES:
            entry, (used, stored) = next(iter(self._waiting.items()))
            state = None if stored else self._copy(entry)
            writes.append((entry, used, state))
            nbytes += len(state or b"")
            del self._waiting[entry]
        if writes:
            entries = {entry for entry, _, state in writes if state is not None}
            self._writing.append(_Batch(entries, nbytes, self._store.write(writes)))

    def purge(self) -> Future[None]:
        """Empties the folder. The sequences that have started by now leave nothing in it."""
        self._purged_at = time.monotonic()
        self._load = None
        self._running.clear()
        self._waiting.clear()
        for batch in self._writing:
            batch.written.cancel()
        self._writing.clear()
        self._cleared = self._store.clear()
        return self._cleared

    def close(self, flush: bool) -> None:
        while flush and self._waiting:
            self.work(idle=True)
        self._store.close()

    def _offer(self, sequence: Sequence, kind: StateKind, indices: Iterable[int]) -> None:
        if not (saving := self._running.get(sequence)):
            return
        for index in indices:
            if (kind, index) not in saving.offered and len(self._waiting) < MOST_WAITING:
                saving.offered.add((kind, index))
                entry = Entry(sequence.request.scope, kind, sequence.keys(index + 1)[index])
                # A block counts as newer than those after it, which are useless without it.
                self._waiting[entry] = saving.admitted - index, (kind, index) in saving.stored

    def _copy(self, entry: Entry) -> memoryview | None:
        place = self._managers[entry.kind].locate(entry.key)
        if place is None or any(entry in batch.entries for batch in self._writing):
            return None
        return self._program.read_state(entry.kind, place, self._store.buffer(entry.kind))
