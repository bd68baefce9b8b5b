"""Who holds which block, and which blocks can be found again by their prefix."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    """A block is in exactly one state: blank, held by sequences, or idle in the cache.

    Blank blocks are handed out most recently used first, and untouched ones last, so that memory
    is committed only as far as it is needed. Idle blocks are evicted least recently used first.
    `passing` ones are less likely to be wanted: while there are more than `spared` of them, they
    are evicted before any other, and before memory is committed.
    """

    def __init__(self, size: int, on_evict: Callable[[bytes], None], spared: int = 0) -> None:
        self.size = size
        self._spared = spared
        self.evictions = 0
        self._on_evict = on_evict
        self._blank: list[int] = []
        self._untouched_from = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._passing: OrderedDict[int, None] = OrderedDict()
        """Those of the idle blocks."""
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._block_of)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def allocate(self) -> int:
        """Needs `available` to be positive."""
        crowded = len(self._passing) > self._spared
        if self._blank:
            block = self._blank.pop()
        elif self._untouched_from < self.size and not crowded:
            block = self._untouched_from
            self._untouched_from += 1
        else:
            block = next(iter(self._passing if crowded else self._idle))
            self._wake(block)
            key = self._key_of.pop(block)
            del self._block_of[key]
            self.evictions += 1
            self._on_evict(key)
        self._holders[block] = 1
        return block

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached run of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def locate(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._wake(block)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Sequence[int], *, passing: bool = False) -> None:
        # Last block first: a prefix is worth more than what follows it, so it is evicted later.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                    if passing:
                        self._passing[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Makes a complete block findable. It replaces an equal one, unless that is held."""
        if (equal := self._block_of.get(key)) is not None:
            if equal not in self._idle:
                return
            self._wake(equal)
            del self._key_of[equal]
            self._blank.append(equal)
        self._block_of[key] = block
        self._key_of[block] = key

    def forget(self) -> None:
        """Empties the cache. Held blocks stay held."""
        self._blank += self._idle
        self._idle.clear()
        self._passing.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _wake(self, block: int) -> None:
        self._idle.pop(block, None)
        self._passing.pop(block, None)
