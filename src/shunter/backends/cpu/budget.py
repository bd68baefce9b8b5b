"""Divides the free memory between weights, the KV pool and the expert cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from shunter.backends.limits import Demand, KvFootprint, Limits
from shunter.backends.step import blocks_for
from shunter.errors import NoRoomError
from shunter.plan import StateKind
from shunter.settings import Settings, Streaming

log = logging.getLogger(__name__)

MB = 1 << 20

DEFAULT_POOL_BYTES = 2048 * MB
"""The prefix cache grows to fill the pool, so by default that stays modest."""

DEFAULT_FLOOR_BYTES = 1536 * MB
"""What an automatic expert cache leaves to other programs, unless memory is scarce."""

MOST_RESERVE_BYTES = 512 * MB
"""A running expert cache gives way to keep this much free, or a 16th of the memory if less."""

USEFUL_CONTEXT = 4096
"""Experts are streamed rather than let a default KV pool shrink below this many tokens."""

_UNBOUNDED = 1 << 50


@dataclass(frozen=True, slots=True)
class Needs:
    """What a plan takes, in bytes."""

    dense: int
    experts: int
    working: int
    """Scratch space and recurrent state. It follows the batch, never the context."""
    kv: KvFootprint
    transit: Callable[[int], int]
    """Room for experts on their way from disk, beside a cache of a given size."""


@dataclass(frozen=True, slots=True)
class Budget:
    blocks: int
    expert_cache: int | None
    """In bytes. None if the experts are all resident."""
    reserve: int = 0
    """The free memory below which the expert cache shrinks."""


def divide_memory(free: int, needs: Needs, settings: Settings) -> Budget:
    """Sizes that the user has chosen come first. The rest follows from what they leave."""
    spare = free - needs.dense - needs.working
    kv = needs.kv
    least = _least_blocks(spare, kv, settings)
    # Memory that is merely free is shared with other programs. What `--memory-mb` gives is not.
    shared = settings.memory_mb is None
    if needs.experts and not fits_whole(free, needs, settings):
        budget = _streamed(spare, needs, least, settings.streaming, shared=shared)
        return replace(budget, reserve=_reserve(free, settings.streaming))
    spare -= needs.experts
    require_room(spare - kv.nbytes(1), needs.dense + needs.experts, _advice(kv))
    return Budget(_kv_blocks(kv, least, share=spare // 2 if shared else spare, limit=spare), None)


def demand(limits: Limits, needs_within: Callable[[Limits], Needs], settings: Settings) -> Demand:
    """The free memory at which `divide_memory` comes to another kind of answer."""
    slot_bytes = needs_within(limits).kv.block_bytes[StateKind.RECURRENT]
    lean, ample = (needs_within(limits.with_slots_within(n, slot_bytes)) for n in (0, _UNBOUNDED))
    kv, chosen = lean.kv, settings.streaming
    useful = kv.nbytes(limits.blocks or _least_blocks(_UNBOUNDED, kv, settings))
    if limits.slots:
        useful += useful // 2  # See `with_slots`.
    fixed = lean.dense + lean.working
    least = fixed + kv.nbytes(1) + (lean.transit(0) if lean.experts else 0)
    whole = fixed + useful + lean.experts
    most = _most(ample)
    if lean.experts and chosen.forced:
        whole = least + useful + min((chosen.cache_mb or 0) * MB, lean.experts)
        most += lean.transit(lean.experts)
    return Demand(min(least, whole), whole, max(whole, most))


def fits_whole(free: int, needs: Needs, settings: Settings) -> bool:
    """Whether all the weights are to stay in memory, and leave room for a useful context."""
    spare, kv = free - needs.dense - needs.working, needs.kv
    fits = spare - needs.experts >= kv.nbytes(
        kv.limits.blocks or _least_blocks(spare, kv, settings)
    )
    return fits and not (needs.experts and settings.streaming.forced)


def with_slots(
    free: int, needs: Needs, needs_within: Callable[[Limits], Needs], settings: Settings
) -> Needs:
    """Recurrent state gets a third of what the weights leave, or an 8th beside streamed experts."""
    limits, slot_bytes = needs.kv.limits, needs.kv.block_bytes[StateKind.RECURRENT]
    spare = free - needs.dense - needs.working + limits.slots * slot_bytes
    if settings.memory_mb and not settings.streaming.forced:
        ample = needs_within(limits.with_slots_within(_UNBOUNDED, slot_bytes))
        if _most(ample) <= free:
            return ample
    whole = needs_within(limits.with_slots_within((spare - needs.experts) // 3, slot_bytes))
    if not needs.experts or fits_whole(free, whole, settings):
        return whole
    return needs_within(limits.with_slots_within(spare // 8, slot_bytes))


def with_longer_steps(
    free: int, needs: Needs, needs_within: Callable[[Limits], Needs], chosen: Streaming
) -> Needs:
    """Each step of a prompt reads nearly all experts, so an eighth of the memory goes on fewer."""
    limits = needs.kv.limits
    taken = (
        needs.dense + needs.working + (chosen.cache_mb or 0) * MB + needs.kv.nbytes(limits.blocks)
    )
    most = needs.working + (free - taken) // 8
    while limits.rows < limits.context and 2 * limits.rows <= limits.most_rows:
        limits = replace(limits, rows=2 * limits.rows)
        if (longer := needs_within(limits)).working > most:
            break
        needs = longer
    return needs


def _most(needs: Needs) -> int:
    pool = needs.kv.nbytes(needs.kv.limits.blocks or needs.kv.ample_blocks(DEFAULT_POOL_BYTES))
    return needs.dense + needs.experts + needs.working + pool


def _least_blocks(spare: int, kv: KvFootprint, settings: Settings) -> int:
    least = blocks_for(kv.limits.context)
    # A context that is out of reach in any case is no reason to starve the experts.
    if settings.max_model_len is None or kv.nbytes(least) > spare:
        return min(least, blocks_for(USEFUL_CONTEXT))
    return least


def _streamed(spare: int, needs: Needs, least: int, chosen: Streaming, *, shared: bool) -> Budget:
    kv = needs.kv
    spare -= needs.transit(spare if chosen.cache_mb is None else chosen.cache_mb * MB)
    require_room(spare - kv.nbytes(1), needs.dense, _advice(kv))
    if chosen.cache_mb is not None:
        wanted = min(chosen.cache_mb * MB, needs.experts)
        blocks = _kv_blocks(kv, least, share=(spare - wanted) // 2, limit=spare)
        cache = min(wanted, max(0, spare - kv.nbytes(blocks)))
        if cache < wanted:
            log.warning("Only %d MB of --cache-mb %d fit in memory", cache // MB, chosen.cache_mb)
        return Budget(blocks, cache)

    floor = min(DEFAULT_FLOOR_BYTES, spare // 4) if shared else 0
    usable = spare - (floor if chosen.cache_floor_mb is None else chosen.cache_floor_mb * MB)
    most = needs.experts
    if chosen.cache_ceil_mb is not None:
        most = min(most, chosen.cache_ceil_mb * MB)
    # Every token gains from the cache, and only the longest conversations from a larger pool.
    blocks = _kv_blocks(kv, least, share=max(usable // 5, (usable - most) // 2), limit=spare)
    return Budget(blocks, min(most, max(0, usable - kv.nbytes(blocks))))


def _reserve(free: int, chosen: Streaming) -> int:
    reserve = min(MOST_RESERVE_BYTES, free // 16)
    floor = chosen.cache_floor_mb
    return reserve if floor is None else min(reserve, floor * MB // 2)


def _kv_blocks(kv: KvFootprint, least: int, share: int, limit: int) -> int:
    """Within `share` bytes if that gives `least` blocks, and otherwise within `limit`."""
    most, chosen = kv.blocks_within(limit), kv.limits.blocks
    if chosen > most:
        log.warning("Only %d of --max-kv-blocks %d fit in memory", most, chosen)
    automatic = max(least, min(kv.ample_blocks(DEFAULT_POOL_BYTES), kv.blocks_within(share)))
    return min(most, chosen or automatic)


def _advice(kv: KvFootprint) -> str:
    """Recurrent state for a whole batch can take more memory than the weights."""
    slots = kv.limits.slots
    state = slots and slots * kv.block_bytes[StateKind.RECURRENT] // MB
    advice = f", and {state} MB of recurrent state: lower --max-batch-size or --max-snapshots"
    return advice if state else ""


def require_room(spare: int, weights: int, advice: str = "") -> None:
    if spare < 0:
        raise NoRoomError(
            f"the model needs {-(spare // MB)} MB more memory than is free, with "
            f"{weights // MB} MB of weights that must stay in it{advice}"
        )
