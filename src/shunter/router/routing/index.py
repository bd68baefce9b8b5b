"""Which back ends hold which prefixes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from shunter.router.routing.vllm_cache import VllmCache

MAX_BLOCKS = 1 << 20
"""What one model's index keeps of events, and again of history, shared among its back ends."""


class PrefixIndex:
    """A key names a block and all before it, so a flat map does the work of a trie.

    Its value has one bit for each back end's slot. A look-up therefore walks the prompt once,
    however many back ends there are.
    """

    def __init__(self) -> None:
        self.holders: dict[int, int] = {}
        self.slots: set[int] = set()
        self.vllm_caches: dict[int, VllmCache] = {}
        """By slot. Where such a cache resumes is no matter of leading blocks, so each is asked."""

    def match(self, keys: Sequence[int]) -> list[int]:
        """How many leading blocks each slot holds."""
        depths = np.zeros(max(self.slots, default=-1) + 1, np.int64)
        holding, depth = (1 << len(depths)) - 1, 0
        for key in keys:
            if not (remaining := holding & self.holders.get(key, 0)):
                break
            if remaining != holding:
                depths[_bits(holding ^ remaining, len(depths))] = depth
                holding = remaining
            depth += 1
        depths[_bits(holding, len(depths))] = depth
        by_slot: list[int] = depths.tolist()
        for slot, vllm_cache in self.vllm_caches.items():
            by_slot[slot] = max(by_slot[slot], vllm_cache.match(keys))
        return by_slot


class CacheView:
    """One back end's part of an index. A block has a reference for each reason to believe in it:

    - the engine *reported* it in an event, and has not reported its eviction;
    - it is *expected*, since a request in flight is about to compute it;
    - the engine was sent it lately, by the router's own *history*, and events cannot tell.
    """

    def __init__(self, index: PrefixIndex, capacity: int, vllm_cache: VllmCache | None = None):
        """`capacity` is the engine's, in blocks. A vLLM server's events go to `vllm_cache`."""
        self.slot = next(slot for slot in range(len(index.slots) + 1) if slot not in index.slots)
        index.slots.add(self.slot)
        self.vllm_cache = vllm_cache
        if vllm_cache is not None:
            index.vllm_caches[self.slot] = vllm_cache
        self._index = index
        self._capacity = capacity
        self._bit = 1 << self.slot
        self._refcounts: dict[int, int] = {}
        self._reported: OrderedDict[int, None] = OrderedDict()
        self._history: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._refcounts) + len(self.vllm_cache or ())

    @property
    def limit(self) -> int:
        return MAX_BLOCKS // max(1, len(self._index.slots))

    def store(self, keys: Sequence[int]) -> None:
        self._extend(self._reported, keys, self.limit)

    def evict(self, keys: Iterable[int]) -> None:
        for key in keys:
            if key in self._reported:
                del self._reported[key]
                self.release([key])

    def remember(self, keys: Sequence[int]) -> None:
        self._extend(self._history, keys, min(self._capacity, self.limit))

    def expect(self, keys: Iterable[int]) -> None:
        refcounts, holders = self._refcounts, self._index.holders
        for key in keys:
            count = refcounts[key] = refcounts.get(key, 0) + 1
            if count == 1:
                holders[key] = holders.get(key, 0) | self._bit

    def release(self, keys: Iterable[int]) -> None:
        """Undoes `expect`."""
        refcounts = self._refcounts
        for key in keys:
            refcounts[key] -= 1
            if not refcounts[key]:
                del refcounts[key]
                self._withdraw(key)

    def clear(self) -> None:
        for known in (self._reported, self._history):
            self.release(known)
            known.clear()
        if self.vllm_cache is not None:
            self.vllm_cache.clear()

    def close(self) -> None:
        """Gives up the slot. Requests still in flight then change an index that nobody reads."""
        for key in self._refcounts:
            self._withdraw(key)
        self._index.slots.remove(self.slot)
        self._index.vllm_caches.pop(self.slot, None)
        self._index = PrefixIndex()
        self._index.holders = dict.fromkeys(self._refcounts, self._bit)

    def _extend(self, known: OrderedDict[int, None], keys: Sequence[int], limit: int) -> None:
        self.expect([key for key in dict.fromkeys(keys) if key not in known])
        # Last block first, as in an engine: a prefix outlives what follows it.
        for key in reversed(keys):
            known[key] = None
            known.move_to_end(key)
        self.release([known.popitem(last=False)[0] for _ in range(len(known) - limit)])

    def _withdraw(self, key: int) -> None:
        holders = self._index.holders
        holders[key] &= ~self._bit
        if not holders[key]:
            del holders[key]


def _bits(mask: int, count: int) -> np.typing.NDArray[np.bool_]:
    packed = np.frombuffer(mask.to_bytes((count + 7) // 8, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)
