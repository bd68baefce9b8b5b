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

    A chunk ends at a branch point, unless the step can take the snapshot on its way past. That is
    for streamed models, whose every step reads most of the experts again.
    """

    def __init__(
        self,
        limits: Limits,
        copy: Callable[[int, int], None],
        on_evict: Callable[[bytes], None],
        in_mid_step: bool,
    ) -> None:
        self._copy = copy
        self._on_evict = on_evict
        self._most_snapshots = limits.slots - limits.sequences
        self._most_staged = self._most_snapshots // 2 if in_mid_step else 0
        self._staged = 0
        """Slots that the present step is to fill. They count as snapshots."""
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
        stops = self.resumable_soon(sequence, 0)[self._most_staged - self._staged :]
        return min([end, *(point * BLOCK_SIZE for point in stops)])

    def stage(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        staged = sequence.staged_snapshots
        for point in self.resumable_soon(sequence, 0):
            if point * BLOCK_SIZE < end and self._staged < self._most_staged:
                staged[point] = self._take_slot()
                self._staged += 1
        return [(point * BLOCK_SIZE - sequence.computed, slot) for point, slot in staged.items()]

    def commit(self, sequence: Sequence, keys: list[bytes], complete: int) -> None:
        for point, slot in self._unstage(sequence).items():
            self._pass_rolling(sequence, point)
            if self._snapshots.setdefault(keys[point - 1], slot) != slot:
                self.free_slots.append(slot)
            self._keep(sequence, point, keys[point - 1])
        rolls = complete not in sequence.branch_points
        if not keys or not self._most_snapshots or sequence.computed % BLOCK_SIZE:
            return
        if rolls and not _rolls_on(sequence, complete):
            return
        self._pass_rolling(sequence, complete)
        if (key := keys[complete - 1]) not in self._snapshots:
            self._copy(sequence.slot, self.restore(key))
            sequence.rolling_snapshot = key if rolls else b""
        self._keep(sequence, complete, key)

    def release(self, sequence: Sequence) -> None:
        self.free_slots += sequence.slot, *self._unstage(sequence).values()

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
        self._snapshots[key] = slot = self._take_slot()
        return slot

    def _take_slot(self) -> int:
        if len(self._snapshots) + self._staged == self._most_snapshots:
            self._evict(next(iter(self._snapshots)))
        return self.free_slots.pop()

    def _unstage(self, sequence: Sequence) -> dict[int, int]:
        staged, sequence.staged_snapshots = sequence.staged_snapshots, {}
        self._staged -= len(staged)
        return staged

    def _pass_rolling(self, sequence: Sequence, point: int) -> None:
        """A snapshot at this point takes over from the rolling one."""
        if (
            sequence.rolling_snapshot in sequence.own_snapshots
        ):  # Unless another has come to want it.
            self._evict(sequence.rolling_snapshot)
        sequence.last_snapshot, sequence.rolling_snapshot = point, b""

    def _keep(self, sequence: Sequence, point: int, key: bytes) -> None:
        self._snapshots.move_to_end(key)
        self._disown(key)
        if point > sequence.shared_blocks or key == sequence.rolling_snapshot:
            self._turns[key] = sequence.own_snapshots
            sequence.own_snapshots.add(key)
        # With few slots a sequence evicts its own. It then keeps its earliest expected branches.
        keys = sequence.keys(point)
        for count in (position // BLOCK_SIZE for position in reversed(sequence.request.branches)):
            if 0 < count <= point and keys[count - 1] in self._snapshots:
                self._snapshots.move_to_end(keys[count - 1])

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
    return behind >= SNAPSHOT_INTERVAL
