"""The memory that streamed experts occupy: fixed slots, which are never returned to the system."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from shunter.backends.cpu import _native
from shunter.backends.cpu.formats import Formats
from shunter.backends.cpu.streaming.policy import Key, Policy
from shunter.plan import Experts

_LEAST_TRANSIT_BYTES = 20 << 20
_MOST_TRANSIT_BYTES = 256 << 20
_LEAST_TRANSIT_SLOTS = 4
"""Two being computed while two are being read."""


class SlotPool:
    """Slots for the layers whose experts agree in shapes and formats.

    There are `transit` more slots than the cache may keep. An expert is read into any free one,
    and only after it has been used is it kept or not. So nothing is copied, nothing in use can be
    evicted, and a cache of no slots at all needs no special case.
    """

    def __init__(
        self, layers: Sequence[Experts], formats: Formats, capacity: int, transit: int
    ) -> None:
        sample = layers[0].experts[0]
        self.layers = layers
        self.capacity = capacity
        self.transit = transit
        self.slot_bytes = _slot_bytes(layers[0], formats)
        self.policy = Policy(len(layers), len(layers[0].experts), capacity)
        self.cached: dict[Key, _native.Mlp] = {}
        memory = _native.Memory((capacity + transit) * self.slot_bytes)
        self.free = [
            formats.place_mlp(sample, memory, slot * self.slot_bytes)
            for slot in reversed(range(capacity + transit))
        ]
        """A stack, so that untouched slots, which take up no memory yet, are used last."""

    @property
    def lent(self) -> int:
        """Slots that are being read into or computed from."""
        return self.capacity + self.transit - len(self.cached) - len(self.free)

    def offer(self, key: Key, slot: _native.Mlp) -> None:
        """Keeps an expert that has been read, unless it is worth less than all that are cached."""
        self.cached[key] = slot
        if (victim := self.policy.admit(key)) is not None:
            self.free.append(self.cached.pop(victim))


def transit_bytes(layers: Sequence[Experts], formats: Formats, cache_bytes: int) -> int:
    """The memory that the slot pools need beyond the cache itself."""
    shares = divide_slots(layers, formats, cache_bytes)
    return sum(transit * _slot_bytes(alike[0], formats) for alike, _, transit in shares)


def divide_slots(
    layers: Sequence[Experts], formats: Formats, cache_bytes: int
) -> list[tuple[list[Experts], int, int]]:
    """Each pool's layers, cache slots and transit slots. All cache the same share of experts."""
    kinds: defaultdict[Hashable, list[Experts]] = defaultdict(list)
    for layer in layers:
        layout = [(formats.of(matrix), matrix.shape) for matrix in layer.experts[0].matrices]
        kinds[len(layer.experts), *layout].append(layer)
    total = sum(len(layer.experts) * _slot_bytes(layer, formats) for layer in layers)
    transit = min(max(cache_bytes // 32, _LEAST_TRANSIT_BYTES), _MOST_TRANSIT_BYTES)
    shares = []
    for alike in kinds.values():
        count = len(alike) * len(alike[0].experts)
        cached, passing = (count * min(size, total) // total for size in (cache_bytes, transit))
        shares.append((alike, cached, max(passing, _LEAST_TRANSIT_SLOTS)))
    return shares


def _slot_bytes(layer: Experts, formats: Formats) -> int:
    return -(-formats.packed_bytes(*layer.experts[0].matrices) // 64) * 64
