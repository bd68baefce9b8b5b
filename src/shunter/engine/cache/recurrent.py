"""The manager of state that lies in a slot, and so exists for one position only."""

from collections import OrderedDict
from collections.abc import Callable

from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE
from shunter.engine.cache.manager import CachingManager
from shunter.engine.sequence import Sequence

SNAPSHOT_INTERVAL = 4 * BLOCK_SIZE
"""The rolling snapshot moves this often in an output, and no more often in a prompt."""


class RecurrentManager(CachingManager):
    """A sequence can resume only from a snapshot.

    Each sequence leaves one at each of its branch points. A rolling one follows it from there, for
    a retry of a prompt that was given up, or for a next turn that repeats the output.

    The least recently used snapshot is evicted. But a turn supersedes the snapshots of the turn
    that it follows, and those go first: otherwise one long session would flush all the others.
    """

    def __init__(
        self, limits: Limits, copy: Callable[[int, int], None], on_evict: Callable[[bytes], None]
    ) -> None:
        self._copy = copy
        self._on_evict = on_evict
        self._most_snapshots = limits.slots - limits.sequences
        self.free_slots = list(reversed(range(limits.slots)))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        """Their slots, in the order of eviction."""
        self._turns: dict[bytes, set[bytes]] = {}
        """For a snapshot within a conversation, the `own_snapshots` of the last turn to want it."""

    def can_resume(self, keys: list[bytes], count: int) -> bool:
        return keys[count - 1] in self._snapshots

    def resumable_soon(self, sequence: Sequence, hit: int) -> list[int]:
        return [point for point in sequence.branch_points if point > max(hit, sequence.complete)]

    def admit(self, sequence: Sequence, hit: list[bytes]) -> None:
        sequence.slot = self.free_slots.pop()
        sequence.last_snapshot, sequence.rolling_snapshot = len(hit), b""
        if not hit:
            return
        self._copy(self._snapshots[hit[-1]], sequence.slot)
        for key in list(self._turns.get(hit[-1], ())):
            self._snapshots.move_to_end(key, last=False)
        for point in sequence.branch_points:
            if point <= len(hit) and hit[point - 1] in self._snapshots:
                self._keep(sequence, point, hit[point - 1])

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        if end > len(sequence.tokens):  # A draft must not leap over the next snapshot.
            return min(end, (sequence.computed // SNAPSHOT_INTERVAL + 1) * SNAPSHOT_INTERVAL)
        boundary = end - end % BLOCK_SIZE
        if sequence.branch_points and sequence.computed < boundary and end < len(sequence.tokens):
            end = boundary  # Only there can the rolling snapshot follow.
        return min([end, *(point * BLOCK_SIZE for point in self.resumable_soon(sequence, 0))])

    def commit(self, sequence: Sequence, keys: list[bytes], complete: int) -> None:
        rolls = complete not in sequence.branch_points
        if not keys or not self._most_snapshots or (rolls and not _rolls_on(sequence, complete)):
            return
        key, passed = keys[complete - 1], sequence.rolling_snapshot
        if passed in sequence.own_snapshots:  # Unless another sequence has come to want it.
            self._evict(passed)
        sequence.last_snapshot, sequence.rolling_snapshot = complete, b""
        if key not in self._snapshots:
            self._copy(sequence.slot, self.restore(key))
            sequence.rolling_snapshot = key if rolls else b""
        self._keep(sequence, complete, key)

    def release(self, sequence: Sequence) -> None:
        self.free_slots.append(sequence.slot)

    def purge(self) -> None:
        self.free_slots += self._snapshots.values()
        self._snapshots.clear()
        for key in list(self._turns):
            self._disown(key)

    def needed(self, count: int) -> range:
        return range(max(0, count - 1), count)

    def locate(self, key: bytes) -> int | None:
        return self._snapshots.get(key)

    def make_room(self, keys: list[bytes]) -> bool:
        return len(keys) <= self._most_snapshots

    def restore(self, key: bytes) -> int:
        if len(self._snapshots) == self._most_snapshots:
            self._evict(next(iter(self._snapshots)))
        self._snapshots[key] = self.free_slots.pop()
        return self._snapshots[key]

    def _keep(self, sequence: Sequence, point: int, key: bytes) -> None:
        self._snapshots.move_to_end(key)
        self._disown(key)
        if point > sequence.shared_blocks or key == sequence.rolling_snapshot:
            self._turns[key] = sequence.own_snapshots
            sequence.own_snapshots.add(key)

    def _disown(self, key: bytes) -> None:
        self._turns.pop(key, set()).discard(key)

    def _evict(self, key: bytes) -> None:
        self.free_slots.append(self._snapshots.pop(key))
        self._disown(key)
        self._on_evict(key)


def _rolls_on(sequence: Sequence, complete: int) -> bool:
    """Whether the rolling snapshot is to move to where the sequence now stands."""
    if sequence.computed > sequence.prompt_length:
        return sequence.computed % SNAPSHOT_INTERVAL == 0
    behind = (complete - sequence.last_snapshot) * BLOCK_SIZE
    return sequence.computed % BLOCK_SIZE == 0 and behind >= SNAPSHOT_INTERVAL
