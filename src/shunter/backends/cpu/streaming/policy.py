"""Decides which experts are worth keeping. It deals in numbers alone, so a trace can replay it."""

from collections.abc import Sequence

import numpy as np

Key = tuple[int, int]
"""A layer and one of its experts."""

HALF_LIFE = 16
"""Steps after which a use counts half. On real routes, 4 or 64 lose one or two points of hits."""

_DECAY = 0.5 ** (1 / HALF_LIFE)


class Policy:
    """Keeps the experts with the highest decayed count of uses.

    Recency alone would not do: layers run in a cycle, so in a cache smaller than one token's
    experts the least recently used is the very one that is needed next.
    """

    def __init__(self, layers: int, experts: int, capacity: int) -> None:
        self._room = capacity
        self._worth = np.zeros((layers, experts), np.float32)
        self._kept = np.zeros((layers, experts), bool)
        self._price = np.full((layers, experts), np.inf, np.float32)
        """The worth of an expert that may be evicted, and infinity for the others."""

    def record(self, layer: int, demand: Sequence[int], row_weight: float) -> None:
        """Notes how many rows want each expert. However many they are, it is at most one use."""
        worth = self._worth[layer]
        worth *= _DECAY
        worth += np.minimum(np.multiply(demand, row_weight), 1)
        np.copyto(self._price[layer], worth, where=self._kept[layer])

    def protect(self, key: Key) -> None:
        """Spares a kept expert until its layer is next recorded."""
        self._price[key] = np.inf

    def admit(self, key: Key) -> Key | None:
        """Returns the expert that must go to make room, which may be the newcomer itself."""
        self._kept[key], self._price[key] = True, self._worth[key]
        if self._room:
            self._room -= 1
            return None
        victim = divmod(int(self._price.argmin()), self._price.shape[1])
        self._kept[victim], self._price[victim] = False, np.inf
        return victim
