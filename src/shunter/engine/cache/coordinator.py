"""Gives sequences every kind of state that their model has, from the prefix cache where it can."""

from collections.abc import Collection

from shunter.backends.base import Program
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE, blocks_for
from shunter.engine.cache.block_pool import BlockPool
from shunter.engine.cache.disk import DiskTier, Store
from shunter.engine.cache.events import EventLog
from shunter.engine.cache.kv import FullManager, WindowedManager
from shunter.engine.cache.manager import CachingManager, StatelessManager, StateManager
from shunter.engine.cache.recurrent import RecurrentManager
from shunter.engine.sequence import Sequence
from shunter.plan import Plan, StateKind

SPARED_BLOCKS = 4
"""Freed blocks that stay cached in any model, as a next turn may branch off just before the end."""


class StateCache:
    """A hit is the longest cached run of full blocks from which every manager can resume.

    The full blocks count and name the context, so a causal model has them even if they are empty.
    """

    def __init__(
        self, plan: Plan, program: Program, limits: Limits, store: Store | None = None
    ) -> None:
        sizes = limits.pool_sizes(limits.blocks, plan)
        self._limits = limits
        self.events = EventLog()
        self.pool = BlockPool(sizes[StateKind.FULL], self._block_evicted)
        # Where most KV is windowed, caching all that is freed would multiply a prompt's memory.
        mostly_windowed = plan.key_widths[StateKind.WINDOWED] > plan.key_widths[StateKind.FULL]
        spared = SPARED_BLOCKS if mostly_windowed else sizes[StateKind.WINDOWED] // 2
        self.window_pool = BlockPool(sizes[StateKind.WINDOWED], self._state_evicted, spared)
        kinds: dict[StateKind, CachingManager] = {StateKind.FULL: FullManager(self.pool)}
        if plan.window:
            kinds[StateKind.WINDOWED] = WindowedManager(self.window_pool, plan.window, limits.rows)
        if plan.recurrent:
            kinds[StateKind.RECURRENT] = RecurrentManager(
                limits, program.copy_slot, self._state_evicted, program.streams_experts
            )
        self.managers: list[StateManager] = (
            [StatelessManager()] if plan.bidirectional else [*kinds.values()]
        )
        """The one that can resume from the fewest places comes last."""
        self._resumes_anywhere = len(self.managers) == 1
        self.disk = DiskTier(store, program, kinds) if store else None

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Gives it the state for its first step. False if it has to wait."""
        reusable = sequence.unread // BLOCK_SIZE if self._caches(sequence) else 0
        keys = sequence.keys(reusable)[:reusable]
        found, hit = self._look_up(keys)
        if hit < reusable and any(self._will_extend(other, keys, hit) for other in running):
            return False
        if not self._fits(sequence, keys[:hit]):
            return False
        if self.disk and self._caches(sequence):
            done, before = self.disk.load(sequence, keys, alone=not running), found
            found, hit = self._look_up(keys)
            if self._resumes_anywhere:
                self.events.stored(sequence, before, found)
            if not (done and self._fits(sequence, keys[:hit])):
                return False
            found = max(found, self.disk.admit(sequence))
        # After pre-emption `reusable` lies in the reply, which the next turn may leave out.
        expected = (*sequence.request.branches, sequence.prompt_length - 1)
        points = {min(reusable, position // BLOCK_SIZE) for position in expected}
        sequence.branch_points = sorted({hit, found, *points, reusable} - {0})
        self._start(sequence, keys[:hit])
        self._save(sequence, 0)
        return self.grow(sequence, len(sequence.tokens))

    def restart(self, sequence: Sequence) -> None:
        """Voids the state of a running sequence whose origin has moved."""
        self.release(sequence)
        self._start(sequence, [])

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for its next step towards `length` tokens. False if there is too little."""
        if length > sequence.reserved:
            if not all(manager.grow(sequence, length) for manager in self.managers):
                return False
            end = min(length, sequence.computed + self._limits.rows) - sequence.origin
            sequence.reserved = sequence.origin + blocks_for(end) * BLOCK_SIZE
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return min(manager.chunk_end(sequence, end) for manager in self.managers)

    def stage(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        return self.managers[-1].stage(sequence, end)

    def commit(self, sequence: Sequence) -> None:
        """Offers the blocks that a step has completed to later requests."""
        before, complete = sequence.complete, (sequence.computed - sequence.origin) // BLOCK_SIZE
        if complete == before:
            return
        keys = sequence.keys(complete) if self._caches(sequence) else []
        if keys and self._resumes_anywhere:
            known = len(self.pool.find(keys[before:complete]))
            self.events.stored(sequence, before + known, complete)
        for manager in self.managers:
            manager.commit(sequence, keys, complete)
        sequence.complete = complete
        self._save(sequence, before)
        for point in sequence.branch_points:
            if before < point <= complete:
                self._report_prefix(sequence, point)

    def release(self, sequence: Sequence) -> None:
        """Undoes `admit`."""
        self._report_prefix(sequence, sequence.complete)
        if self.disk:
            self.disk.save_state(sequence, self._own_hit(sequence, sequence.complete))
            self.disk.release(sequence)
        for manager in self.managers:
            manager.release(sequence)
        sequence.branch_points = []

    def purge(self) -> int:
        """Empties the prefix cache in memory, and returns how many blocks of context were in it."""
        count = self.pool.cached
        for manager in self.managers:
            manager.purge()
        self.events.cleared()
        return count

    def _start(self, sequence: Sequence, hit: list[bytes]) -> None:
        for manager in self.managers:
            manager.admit(sequence, hit)
        sequence.complete = len(hit)
        sequence.computed = sequence.reserved = sequence.origin + len(hit) * BLOCK_SIZE

    def _fits(self, sequence: Sequence, hit: list[bytes]) -> bool:
        return all(manager.fits(sequence, hit) for manager in self.managers)

    def _save(self, sequence: Sequence, before: int) -> None:
        """Offers the disk what it has completed since `before`, with the state at branch points."""
        if self.disk:
            self.disk.save_blocks(sequence, range(before, sequence.complete))
            for point in sequence.branch_points:
                if before < point <= sequence.complete:
                    self.disk.save_state(sequence, point)

    def _own_hit(self, sequence: Sequence, count: int) -> int:
        return self._look_up(sequence.keys(count)[:count])[1] if self._caches(sequence) else 0

    def _caches(self, sequence: Sequence) -> bool:
        return self._limits.prefix_caching and sequence.origin == 0

    def _look_up(self, keys: list[bytes]) -> tuple[int, int]:
        """How many leading blocks are cached, and how many of those are a hit."""
        found = len(self.pool.find(keys))
        return found, next((n for n in range(found, 0, -1) if self._can_resume(keys, n)), 0)

    def _can_resume(self, keys: list[bytes], count: int) -> bool:
        return all(manager.can_resume(keys, count) for manager in reversed(self.managers))

    def _will_extend(self, other: Sequence, keys: list[bytes], hit: int) -> bool:
        """Whether `other` is about to make a longer hit possible, which is worth waiting for."""
        counts = self.managers[-1].resumable_soon(other, hit) if self._caches(other) else []
        return any(n <= len(keys) and other.keys(n)[n - 1] == keys[n - 1] for n in counts)

    def _report_prefix(self, sequence: Sequence, count: int) -> None:
        if self._caches(sequence) and not self._resumes_anywhere:
            self.events.add_prefix(sequence, self._own_hit(sequence, count))

    def _block_evicted(self, key: bytes) -> None:
        if self._resumes_anywhere:
            self.events.removed([key])
        for keys in self.events.prefixes_with(key):
            self.events.drop_prefix(keys)

    def _state_evicted(self, key: bytes) -> None:
        for keys in self.events.prefixes_with(key):
            if not self._can_resume(keys, len(keys)):
                self.events.drop_prefix(keys)
