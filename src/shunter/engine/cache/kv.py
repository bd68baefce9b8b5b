"""The managers of state that lies in blocks: all of a sequence's, or only those of a window."""

import sys
from array import array
from collections.abc import Callable

from shunter.backends.step import BLOCK_SIZE, blocks_for
from shunter.engine.cache.block_pool import BlockPool
from shunter.engine.cache.manager import CachingManager
from shunter.engine.sequence import Sequence


class BlockManager(CachingManager):
    """A sequence holds its last `reach` complete blocks, and those of its next `rows` tokens."""

    def __init__(
        self, pool: BlockPool, table: "Callable[[Sequence], array[int]]", reach: int, rows: int
    ) -> None:
        self._pool = pool
        self._table = table
        self._reach = reach
        self._rows = rows

    def fits(self, sequence: Sequence, hit: list[bytes]) -> bool:
        shared = self._pool.find(hit[self._first_needed(len(hit)) :])
        end = min(len(sequence.tokens) - sequence.origin, len(hit) * BLOCK_SIZE + self._rows)
        return blocks_for(end) - len(hit) + self._pool.count_idle(shared) <= self._pool.available

    def admit(self, sequence: Sequence, hit: list[bytes]) -> None:
        first = self._first_needed(len(hit))
        shared = self._pool.find(hit[first:])
        self._pool.hold(shared)
        self._table(sequence).extend([0] * first + shared)

    def grow(self, sequence: Sequence, length: int) -> bool:
        table, end = self._table(sequence), min(length, sequence.computed + self._rows)
        needed = blocks_for(end - sequence.origin) - len(table)
        if needed > self._pool.available:
            return False
        table.extend(self._pool.allocate() for _ in range(needed))
        return True

    def commit(self, sequence: Sequence, keys: list[bytes], complete: int) -> None:
        for index, key in enumerate(keys[sequence.complete : complete], sequence.complete):
            self._pool.publish(self._table(sequence)[index], key)

    def release(self, sequence: Sequence) -> None:
        table = self._table(sequence)
        self._pool.release(table[self._first_needed(sequence.complete) :])
        del table[:]

    def purge(self) -> None:
        self._pool.forget()

    def needed(self, count: int) -> range:
        return range(self._first_needed(count), count)

    def locate(self, key: bytes) -> int | None:
        return self._pool.locate(key)

    def make_room(self, keys: list[bytes]) -> bool:
        cached = [block for block in map(self.locate, keys) if block is not None]
        self._pool.hold(cached)
        fits = len(keys) - len(cached) <= self._pool.available
        self._pool.release(cached)  # They are now the last to be evicted.
        return fits

    def restore(self, key: bytes) -> int:
        block = self._pool.allocate()
        self._pool.publish(block, key)
        self._pool.release([block])
        return block

    def _first_needed(self, complete: int) -> int:
        """The first block that the tokens after `complete` blocks can see."""
        return max(0, complete - self._reach)


class FullManager(BlockManager):
    """A sequence holds a block for every token that it knows."""

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool, lambda each: each.blocks, sys.maxsize, sys.maxsize)


class WindowedManager(BlockManager):
    """A sequence holds one window of blocks, and those of its next chunk.

    Blocks are freed only behind the last complete block, so a rejected draft never needs one back.
    Freed blocks stay cached, as passing ones unless they lead up to a branch point: otherwise one
    long prompt would flush the windows of every other conversation.
    """

    def __init__(self, pool: BlockPool, window: int, rows: int) -> None:
        super().__init__(pool, lambda each: each.window_blocks, blocks_for(window - 1), rows)

    def can_resume(self, keys: list[bytes], count: int) -> bool:
        return all(keys[i] in self._pool for i in self.needed(count))

    def admit(self, sequence: Sequence, hit: list[bytes]) -> None:
        super().admit(sequence, hit)
        # The windows at earlier branch points count as used, or a long turn would outlive them.
        for point in sequence.branch_points:
            if point < len(hit):
                window = self._pool.find(hit[self._first_needed(point) : point])
                self._pool.hold(window)
                self._pool.release(window)

    def commit(self, sequence: Sequence, keys: list[bytes], complete: int) -> None:
        super().commit(sequence, keys, complete)
        for index in range(self._first_needed(sequence.complete), self._first_needed(complete)):
            # One block more, since a chat template may rewrite the last tokens of its prompt.
            wanted = any(0 < point - index <= self._reach + 1 for point in sequence.branch_points)
            self._pool.release([sequence.window_blocks[index]], passing=not wanted)
