"""A vLLM server's prefix cache, rebuilt from its events under keys that the router can derive.

vLLM keeps one cache for each group of like layers, each with its own block size. A block's hash
names the prefix that ends with it, in every group alike. A request resumes where all groups can:
full attention needs every block before that point, a sliding window the blocks that it spans, and
a recurrent layer the one block that ends there.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import NamedTuple

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.hashing import block_key, scope_key, short_hash
from shunter.kv_events.wire import BlockRemoved, BlockStored, Event, as_int

_FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
_INSIDE = -1
"""In place of a key, for a block of theirs that ends inside one of ours. It is never looked up."""


class _Prefix(NamedTuple):
    salt: str
    length: int
    key: bytes
    """Ours, for as many of our blocks as it fills."""
    rest: Sequence[int] = ()
    """The tokens after those."""

    @classmethod
    def empty(cls, salt: str) -> "_Prefix":
        return cls(salt, 0, scope_key(salt.encode()))

    def extended(self, tokens: Sequence[int], media: bytes) -> "_Prefix":
        # An image's tokens are mere placeholders, so its block must not pass for theirs.
        key = block_key(self.key, array("i"), media) if media else self.key
        pending = array("i", [*self.rest, *tokens])
        filled = len(pending) - len(pending) % BLOCK_SIZE
        for start in range(0, filled, BLOCK_SIZE):
            key = block_key(key, pending[start : start + BLOCK_SIZE])
        return _Prefix(self.salt, self.length + len(tokens), key, pending[filled:] or ())


@dataclass(slots=True)
class _KvCacheGroup:
    """Depths and strides count our blocks."""

    block_size: int = 1
    window: int | None = None
    """The tokens before a point that resuming there needs. None is all of them."""
    blocks: dict[int, int] = field(default_factory=dict)
    """By their hash, our key for the block's end."""
    copies: Counter[int] = field(default_factory=Counter)
    """By their hash, further copies of a block. Each is reported when it is removed."""
    ends: Counter[int] = field(default_factory=Counter)
    """Several hashes share a key if they also cover the tokens after their blocks."""

    @property
    def stride(self) -> int:
        return math.lcm(self.block_size, BLOCK_SIZE) // BLOCK_SIZE

    def learn(self, event: BlockStored) -> None:
        # An entry for part of a block gives that part's size.
        self.block_size = max(self.block_size, event.block_size)
        kind, window = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
        if kind not in _FULL_KINDS and (kind not in (None, "unknown") or window or event.skipped):
            self.window = max(1, (window or 1) - 1)

    def add(self, block: int, prefix: _Prefix, *, may_be_a_copy: bool) -> None:
        if block not in self.blocks:
            key = self.blocks[block] = _INSIDE if prefix.rest else short_hash(prefix.key)
            self.ends[key] += 1
        elif may_be_a_copy:
            self.copies[block] += 1

    def remove(self, block: int) -> None:
        if block in self.copies:
            _decrement(self.copies, block)
        elif block in self.blocks:
            _decrement(self.ends, self.blocks.pop(block))

    def leading(self, keys: Sequence[int]) -> int:
        """The depth to which it holds every block."""
        ends = keys[self.stride - 1 :: self.stride]
        return self.stride * len(list(takewhile(self.ends.__contains__, ends)))

    def retreat(self, keys: Sequence[int], depth: int) -> int:
        """`depth` if it holds the window before that. Otherwise, where a missing block starts."""
        before_window = max(0, depth * BLOCK_SIZE - (self.window or 0)) // BLOCK_SIZE
        ends = range(depth, before_window, -self.stride)
        return next((end - self.stride for end in ends if keys[end - 1] not in self.ends), depth)


class VllmCache:
    def __init__(self, adapter: str | None = None) -> None:
        """It follows the blocks of this LoRA adapter, or else of the base model."""
        self._adapter = adapter
        self._groups: dict[int, _KvCacheGroup] = {}
        self._prefixes: dict[int, _Prefix] = {}
        """By their hash, for the blocks that any group holds."""

    def __len__(self) -> int:
        """What its fullest group holds, in our blocks."""
        tokens = (len(group.blocks) * group.block_size for group in self._groups.values())
        return max(tokens, default=0) // BLOCK_SIZE

    def match(self, keys: Sequence[int]) -> int:
        """How many of a prompt's blocks the server would not compute again."""
        if not (groups := self._groups.values()):
            return 0
        alignment = math.lcm(*(group.stride for group in groups))
        depth = min(len(keys) if group.window else group.leading(keys) for group in groups)
        while depth := depth - depth % alignment:
            earlier = min(group.retreat(keys, depth) for group in groups)
            if earlier == depth:
                break
            depth = earlier
        return depth

    def apply(self, events: Iterable[Event], limit: int) -> None:
        """Beyond `limit` of their blocks, it starts again."""
        for event in _complete_stores_first(events):
            match event:
                case BlockStored():
                    self._store(event)
                case BlockRemoved():
                    self._remove(event)
                case _:
                    self.clear()
            if len(self._prefixes) > limit:
                self.clear()

    def clear(self) -> None:
        self._groups.clear()
        self._prefixes.clear()

    def _store(self, event: BlockStored) -> None:
        group = self._groups.setdefault(event.group_idx or 0, _KvCacheGroup())
        group.learn(event)
        if (event.lora_name or event.lora_id or None) != self._adapter:
            return
        for block, prefix in self._locate(event):
            self._prefixes[block] = prefix
            # A report of blocks that were only reused looks like a store from a prompt's start.
            group.add(block, prefix, may_be_a_copy=event.parent_block_hash is not None)

    def _remove(self, event: BlockRemoved) -> None:
        holder = self._groups.get(event.group_idx or 0, _KvCacheGroup())
        for block in map(as_int, event.block_hashes):
            holder.remove(block)
            if not any(block in group.blocks for group in self._groups.values()):
                self._prefixes.pop(block, None)

    def _locate(self, event: BlockStored) -> list[tuple[int, _Prefix]]:
        """The prefix that each of its hashes names, where that can be told.

        An event does not say which blocks it has skipped. What a group keeps are the last blocks
        before a point where it can resume, so a new hash is taken to lie just before the next.
        """
        hashes, size = [as_int(each) for each in event.block_hashes], event.block_size
        parent = None if event.parent_block_hash is None else as_int(event.parent_block_hash)
        known = {block: self._prefixes[block] for block in hashes if block in self._prefixes}
        if parent is not None and parent not in self._prefixes:
            return list(known.items())
        if not event.skipped:
            known.clear()
        salt, media = _read_extra_keys(event)
        # The salt comes with the first block, which may have been skipped.
        salt = next((prefix.salt for prefix in known.values()), salt)
        start = _Prefix.empty(salt) if parent is None else self._prefixes[parent]

        places: dict[int, int] = {}
        place = len(event.token_ids) // size
        for index, block in reversed(list(enumerate(hashes))):
            place = ((known[block].length - start.length) // size if block in known else place) - 1
            places[place] = index

        located, prefix = [], start
        for place in range(len(event.token_ids) // size):
            tokens = event.token_ids[place * size : (place + 1) * size]
            prefix = prefix.extended(tokens, media.get(places.get(place, -1), b""))
            if place in places:
                block = hashes[places[place]]
                located.append((block, known.get(block, prefix)))
        return located


def _read_extra_keys(event: BlockStored) -> tuple[str, dict[int, bytes]]:
    """The request's `cache_salt`, and the images or embeddings of each hash that has any."""
    salt, media = "", {}
    for index, keys in enumerate(event.extra_keys or ()):
        own = (keys or [])[bool(event.lora_name or event.lora_id) :]
        salt = next((key for key in own if isinstance(key, str)), salt)
        if held := [key for key in own if not isinstance(key, str)]:
            media[index] = repr(held).encode()
    return salt, media


def _complete_stores_first(events: Iterable[Event]) -> Iterator[Event]:
    """Among the stores of one step, those that skip nothing tell where the others' blocks lie."""
    for _, run in groupby(events, type):
        yield from sorted(run, key=lambda each: isinstance(each, BlockStored) and each.skipped > 0)


def _decrement(counts: Counter[int], key: int) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
