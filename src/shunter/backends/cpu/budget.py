"""Divides the free memory between weights, the KV pool and the expert cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from shunter.backends.base import Capacity
from shunter.backends.step import blocks_for
from shunter.errors import LoadError
from shunter.settings import Settings

log = logging.getLogger(__name__)

MB = 1 << 20

DEFAULT_POOL_BYTES = 2048 * MB
"""The prefix cache grows to fill the pool, so by default that stays modest."""

DEFAULT_FLOOR_BYTES = 1536 * MB
"""What an automatic expert cache leaves to other programs, unless memory is scarce."""

USEFUL_CONTEXT = 4096
"""Experts are streamed rather than let a default KV pool shrink below this many tokens."""


@dataclass(frozen=True, slots=True)
class Needs:
    """What a plan takes, in bytes."""

    dense: int
    experts: int
    working: int
    """Scratch space and recurrent state. It follows the batch, never the context."""
    page: int
    """One block of the KV pool."""
    transit: Callable[[int], int]
    """Room for experts on their way from disk, beside a cache of a given size."""


@dataclass(frozen=True, slots=True)
class Budget:
    blocks: int
    expert_cache: int | None
    """In bytes. None if the experts are all resident."""


def divide_memory(free: int, needs: Needs, capacity: Capacity, settings: Settings) -> Budget:
    """Sizes that the user has chosen come first. The rest follows from what they leave."""
    spare = free - needs.dense - needs.working
    # A context that is out of reach in any case is no reason to starve the experts.
    reachable = blocks_for(capacity.context) * needs.page <= spare
    pool = _Pool(needs.page, capacity, settings.max_model_len is not None and reachable)
    fits = spare - needs.experts >= pool.least * needs.page
    if needs.experts and (settings.streaming.forced or not fits):
        return _streamed(spare, needs, pool, settings)
    spare -= needs.experts
    require_room(spare - needs.page, needs.dense + needs.experts)
    return Budget(pool.blocks(share=spare // 2, limit=spare), None)


def _streamed(spare: int, needs: Needs, pool: "_Pool", settings: Settings) -> Budget:
    chosen = settings.streaming
    spare -= needs.transit(spare if chosen.cache_mb is None else chosen.cache_mb * MB)
    require_room(spare - needs.page, needs.dense)
    if chosen.cache_mb is not None:
        wanted = min(chosen.cache_mb * MB, needs.experts)
        blocks = pool.blocks(share=(spare - wanted) // 2, limit=spare)
        cache = min(wanted, max(0, spare - blocks * needs.page))
        if cache < wanted:
            log.warning("Only %d MB of --cache-mb %d fit in memory", cache // MB, chosen.cache_mb)
        return Budget(blocks, cache)

    floor = min(DEFAULT_FLOOR_BYTES, spare // 4)
    usable = spare - (floor if chosen.cache_floor_mb is None else chosen.cache_floor_mb * MB)
    most = needs.experts
    if chosen.cache_ceil_mb is not None:
        most = min(most, chosen.cache_ceil_mb * MB)
    # Every token gains from the cache, and only the longest conversations from a larger pool.
    blocks = pool.blocks(share=max(usable // 5, (usable - most) // 2), limit=spare)
    return Budget(blocks, min(most, max(0, usable - blocks * needs.page)))


class _Pool:
    """The sizes, in blocks, that would suit the KV pool."""

    def __init__(self, page_bytes: int, capacity: Capacity, whole_context: bool) -> None:
        self._page_bytes = max(1, page_bytes)
        self._chosen = capacity.blocks
        sequence = blocks_for(capacity.context)
        batch = min(sequence * capacity.sequences, DEFAULT_POOL_BYTES // self._page_bytes)
        self._ample = max(sequence, batch)
        useful = sequence if whole_context else min(sequence, blocks_for(USEFUL_CONTEXT))
        self.least = self._chosen or useful

    def blocks(self, share: int, limit: int) -> int:
        """Within `share` bytes if that is enough to be useful, and otherwise within `limit`."""
        most = limit // self._page_bytes
        if not self._chosen:
            return min(most, max(self.least, min(self._ample, share // self._page_bytes)))
        if self._chosen > most:
            log.warning("Only %d of --max-kv-blocks %d fit in memory", most, self._chosen)
        return min(most, self._chosen)


def require_room(spare: int, weights: int) -> None:
    if spare < 0:
        raise LoadError(
            f"the model needs {-(spare // MB)} MB more memory than is free, with "
            f"{weights // MB} MB of weights that must stay in it"
        )
