"""Divides the memory of streamed experts: slots to compute from, and buffers to read into."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from shunter.backends.cpu import _native
from shunter.backends.cpu.formats import Formats
from shunter.plan import Experts, Mlp

_LEAST_BUFFER_BYTES = 32 << 20
_MOST_BUFFER_BYTES = 256 << 20
_BUFFERS_PER_ROUTE = 6
"""A token's experts for one layer and the next, wrong guesses, and those kept for misses."""
_LEAST_BUFFERS = 4
"""Some being computed while others are being read."""


class Share(NamedTuple):
    """The slots for the experts that agree in shapes and formats."""

    experts: list[Mlp]
    capacity: int
    slot_bytes: int

    def pool(self, formats: Formats, layers: Sequence[Experts]) -> _native.SlotPool:
        size = (self.capacity + 1) * self.slot_bytes  # With the pool's shape.
        memory, starts = _native.Memory(size), range(0, size, self.slot_bytes)
        slots = [formats.place_mlp(self.experts[0], memory, at) for at in starts]
        counts = len(layers), max(len(layer.experts) for layer in layers)
        return _native.SlotPool(memory, slots, self.slot_bytes, *counts)


def divide_slots(layers: Sequence[Experts], formats: Formats, cache_bytes: int) -> list[Share]:
    """Every pool caches the same part of its experts."""
    kinds: defaultdict[Hashable, list[Mlp]] = defaultdict(list)
    for expert in _experts(layers):
        kinds[*((formats.of(matrix), matrix.shape) for matrix in expert.matrices)].append(expert)
    sized = [(alike, _slot_bytes(alike[0], formats)) for alike in kinds.values()]
    total = sum(len(alike) * size for alike, size in sized)
    cached = min(cache_bytes, total)
    return [Share(alike, len(alike) * cached // total, size) for alike, size in sized]


def buffer_count(layers: Sequence[Experts], cache_bytes: int) -> int:
    size, routes = _buffer_bytes(layers), max(layer.route.top_k for layer in layers)
    wanted = max(cache_bytes // 32, _BUFFERS_PER_ROUTE * routes * size, _LEAST_BUFFER_BYTES)
    useful = 2 * sum(len(layer.experts) for layer in layers)
    return max(_LEAST_BUFFERS, min(min(wanted, _MOST_BUFFER_BYTES) // size, useful))


def transit_bytes(layers: Sequence[Experts], cache_bytes: int) -> int:
    """The memory that streaming needs beyond the cache itself."""
    return buffer_count(layers, cache_bytes) * _buffer_bytes(layers)


def _experts(layers: Sequence[Experts]) -> Iterator[Mlp]:
    return (expert for layer in layers for expert in layer.experts)


def _slot_bytes(expert: Mlp, formats: Formats) -> int:
    return -(-formats.packed_bytes(*expert.matrices) // 64) * 64


def _buffer_bytes(layers: Sequence[Experts]) -> int:
    slack = 2 * _native.READ_ALIGNMENT
    extents = ({e for matrix in mlp.matrices for e in matrix.extents} for mlp in _experts(layers))
    return max(slack, *(sum(e.size + slack for e in each) for each in extents))
