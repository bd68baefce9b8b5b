"""Gives sequences their state, from the prefix cache where it can."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shunter.backends.step import BLOCK_SIZE, blocks_for
from shunter.engine.blocks import BlockPool
from shunter.engine.hashing import short_hash
from shunter.engine.limits import SNAPSHOTS, Limits
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from shunter.engine.sequence import Sequence

SNAPSHOT_INTERVAL = 4 * BLOCK_SIZE
"""Within the output. The next turn of a chat recomputes at most this many tokens."""


class Snapshot(NamedTuple):
    slot: int
    keys: list[bytes]
    """Of the blocks that lead up to it."""


class StateCache:
    """A recurrent model can resume only where a snapshot of its slot was taken.

    Snapshots are taken where a later request is likely to branch off: at the end of a prompt, where
    a prompt left the cached pages, and near the end of the output.
    """

    def __init__(self, limits: Limits, blocks: int, copy_slot: Callable[[int, int], None]) -> None:
        self._limits = limits
        self._copy_slot = copy_slot
        self.pool = BlockPool(blocks, self._evicted)
        self._free_slots = list(reversed(range(limits.slots)))
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()
        self.events: list[CacheEvent] = []

    def admit(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Reserves state for all of its known tokens. False if it has to wait."""
        if self._limits.bidirectional:
            return True
        reusable = sequence.unread // BLOCK_SIZE if self._caches(sequence) else 0
        keys = sequence.keys(reusable)[:reusable]
        found = self.pool.find(keys)
        hit = len(found)
        while self._limits.recurrent and hit and keys[hit - 1] not in self._snapshots:
            hit -= 1
        if hit < reusable and any(self._will_extend(other, keys, hit) for other in running):
            return False
        needed = blocks_for(len(sequence.tokens) - sequence.origin) - hit
        if needed + self.pool.count_idle(found[:hit]) > self.pool.available:
            return False

        if self._limits.recurrent:
            sequence.slot = self._free_slots.pop()
            sequence.snapshot_at = [
                n * BLOCK_SIZE for n in sorted({len(found), reusable}) if n > hit
            ]
            if hit:
                self._snapshots.move_to_end(keys[hit - 1])
                self._copy_slot(self._snapshots[keys[hit - 1]].slot, sequence.slot)
        self.pool.hold(found[:hit])
        sequence.blocks.extend(found[:hit])
        sequence.blocks.extend(self.pool.allocate() for _ in range(needed))
        sequence.published = hit
        sequence.computed = sequence.origin + hit * BLOCK_SIZE
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Reserves pages for `length` tokens. False if there are too few."""
        needed = blocks_for(length - sequence.origin) - len(sequence.blocks)
        if needed <= 0 or self._limits.bidirectional:
            return True
        if needed > self.pool.available:
            return False
        sequence.blocks.extend(self.pool.allocate() for _ in range(needed))
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers what a step has completed to later requests."""
        full = sequence.computed // BLOCK_SIZE
        if full == sequence.published or not self._caches(sequence):
            return
        keys = sequence.keys(full)
        added = [
            index
            for index in range(sequence.published, full)
            if self.pool.publish(sequence.blocks[index], keys[index])
        ]
        sequence.published = full
        if self._limits.recurrent:
            self._snapshot_if_due(sequence, keys[:full])
        elif added:
            self._announce(sequence, added[0], full)

    def release_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.published = 0
        sequence.computed = sequence.origin

    def release(self, sequence: Sequence) -> None:
        """Undoes `admit`."""
        self.release_pages(sequence)
        if self._limits.recurrent:
            self._free_slots.append(sequence.slot)

    def purge(self) -> int:
        self._free_slots += (snapshot.slot for snapshot in self._snapshots.values())
        self._snapshots.clear()
        self.events.append(CacheCleared())
        return self.pool.forget()

    def _caches(self, sequence: Sequence) -> bool:
        limits = self._limits
        return limits.prefix_caching and not limits.bidirectional and sequence.origin == 0

    def _will_extend(self, other: Sequence, keys: list[bytes], hit: int) -> bool:
        """Whether `other` is about to make a longer hit possible, which is worth waiting for."""
        if self._limits.recurrent:
            reachable = [position // BLOCK_SIZE for position in other.snapshot_at]
        else:
            pending = other.computed < (hit + 1) * BLOCK_SIZE <= len(other.tokens)
            reachable = [hit + 1] if pending and self._caches(other) else []
        return any(hit < n <= len(keys) and other.keys(n)[n - 1] == keys[n - 1] for n in reachable)

    def _snapshot_if_due(self, sequence: Sequence, keys: list[bytes]) -> None:
        superseded = None
        if sequence.snapshot_at and sequence.snapshot_at[0] == sequence.computed:
            del sequence.snapshot_at[0]
        elif (
            sequence.computed > sequence.prompt_length and not sequence.computed % SNAPSHOT_INTERVAL
        ):
            superseded, sequence.rolling_snapshot = sequence.rolling_snapshot, keys[-1]
        else:
            return
        if superseded and superseded in self._snapshots:
            self._drop_snapshot(superseded)
        if keys[-1] in self._snapshots:
            return
        if len(self._snapshots) == SNAPSHOTS:
            self._drop_snapshot(next(iter(self._snapshots)))
        snapshot = self._snapshots[keys[-1]] = Snapshot(self._free_slots.pop(), keys)
        self._copy_slot(sequence.slot, snapshot.slot)
        self._announce(sequence, 0, len(keys))

    def _drop_snapshot(self, key: bytes) -> None:
        slot, keys = self._snapshots.pop(key)
        self._free_slots.append(slot)
        kept = {key for snapshot in self._snapshots.values() for key in snapshot.keys}
        if lost := [short_hash(key) for key in keys if key not in kept]:
            self.events.append(BlocksRemoved(lost))

    def _evicted(self, key: bytes) -> None:
        if key in self._snapshots:
            self._drop_snapshot(key)
        self.events.append(BlocksRemoved([short_hash(key)]))

    def _announce(self, sequence: Sequence, first: int, end: int) -> None:
        keys = sequence.keys(end)
        self.events.append(
            BlocksStored(
                hashes=[short_hash(key) for key in keys[first:end]],
                parent=short_hash(keys[first - 1]) if first else None,
                tokens=sequence.tokens[first * BLOCK_SIZE : end * BLOCK_SIZE].tolist(),
            )
        )
