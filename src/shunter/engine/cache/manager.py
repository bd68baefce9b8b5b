"""What the cache asks of each kind of state. Counts are in blocks, and a key names a prefix."""

from abc import ABC, abstractmethod

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.sequence import Sequence


class StateManager:
    """The defaults suit a kind of state that has nothing to do at that point."""

    def can_resume(self, keys: list[bytes], count: int) -> bool:
        """Whether it holds the state at the end of `keys[:count]`, whose full blocks are cached."""
        return True

    def resumable_soon(self, sequence: Sequence, hit: int) -> list[int]:
        """Hits longer than `hit` that a running sequence is about to make possible."""
        return (
            [hit + 1] if sequence.computed < (hit + 1) * BLOCK_SIZE <= len(sequence.tokens) else []
        )

    def fits(self, sequence: Sequence, hit: list[bytes]) -> bool:
        """Whether `admit` and the first `grow` would succeed."""
        return True

    def admit(self, sequence: Sequence, hit: list[bytes]) -> None:
        """Gives a sequence the state at the end of its cached prefix, which may be empty."""

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for the next step towards `length` tokens. False if there is too little."""
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could run up to `end` has to stop."""
        return end

    def stage(self, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        """The `Segment.snapshots` of the chunk that is about to run up to `end`."""
        return []

    def commit(self, sequence: Sequence, keys: list[bytes], complete: int) -> None:
        """Notes blocks beyond `sequence.complete`. There are no `keys` unless they are cached."""

    def release(self, sequence: Sequence) -> None:
        """Undoes `admit`, `grow` and `stage`."""

    def purge(self) -> None:
        """Forgets every prefix. Running sequences keep their state."""


class CachingManager(StateManager, ABC):
    """Its cached entries, which are blocks or slots, can be saved elsewhere and brought back."""

    @abstractmethod
    def needed(self, count: int) -> range:
        """The blocks whose keys name the entries that it takes to resume after `count` of them."""

    @abstractmethod
    def locate(self, key: bytes) -> int | None:
        """The block or slot of a cached entry."""

    @abstractmethod
    def make_room(self, keys: list[bytes]) -> bool:
        """Whether those of `keys` that are not cached can now be restored, and evict no other."""

    @abstractmethod
    def restore(self, key: bytes) -> int:
        """Caches a block or slot under a new key. The caller fills it before the next step."""


class StatelessManager(StateManager):
    """A bidirectional model keeps nothing between steps, so it reads a sequence whole."""

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return end if end == len(sequence.tokens) else sequence.computed
