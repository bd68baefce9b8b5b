"""Tells routers, which count a prompt's leading blocks, what the prefix cache holds."""

from shunter.backends.step import BLOCK_SIZE
from shunter.engine.hashing import short_hash
from shunter.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from shunter.engine.sequence import Sequence


class EventLog:
    """With windowed or recurrent state, not every cached block is one from which to resume.

    Such a model reports whole prefixes: a block is stored while it leads to a point of resumption.
    """

    def __init__(self) -> None:
        self.pending: list[CacheEvent] = []
        self._prefixes: dict[bytes, dict[bytes, list[bytes]]] = {}
        """For each block, the keys of the reported prefixes that include it, by their last."""

    def stored(self, sequence: Sequence, first: int, end: int) -> None:
        if first < end:
            keys = sequence.keys(end)
            tokens = sequence.tokens[first * BLOCK_SIZE : end * BLOCK_SIZE]
            parent = short_hash(keys[first - 1]) if first else None
            hashes = [short_hash(key) for key in keys[first:end]]
            adapter = sequence.adapter.name if sequence.adapter else None
            self.pending.append(BlocksStored(hashes, parent, tokens.tolist(), adapter))

    def removed(self, keys: list[bytes]) -> None:
        if keys:
            self.pending.append(BlocksRemoved([short_hash(key) for key in keys]))

    def cleared(self) -> None:
        self._prefixes.clear()
        self.pending.append(CacheCleared())

    def add_prefix(self, sequence: Sequence, count: int) -> None:
        keys = sequence.keys(count)[:count]
        self.stored(sequence, sum(key in self._prefixes for key in keys), count)
        for key in keys:
            self._prefixes.setdefault(key, {})[keys[-1]] = keys

    def prefixes_with(self, key: bytes) -> list[list[bytes]]:
        return list(self._prefixes.get(key, {}).values())

    def drop_prefix(self, keys: list[bytes]) -> None:
        for key in keys:
            del self._prefixes[key][keys[-1]]
            if not self._prefixes[key]:
                del self._prefixes[key]
        self.removed([key for key in keys if key not in self._prefixes])
