"""What a plan needs of a GPU's memory."""

import torch

from shunter.backends.limits import KvFootprint, Limits
from shunter.backends.step import blocks_for
from shunter.backends.torch.program import SAMPLED_AT_ONCE
from shunter.backends.torch.state import state_bytes
from shunter.plan import Plan, StateKind

_SHARE_OF_FREE = 0.9
"""The rest is for code, graphs, the allocator's slack and other programs."""

_SAMPLER_BYTES_PER_LOGIT = 64
_LIVE_VALUES = 16
"""More than a step holds at once, counting the terms of sums and the graphs' own copies."""

_LEAST_CONTEXT = 2048
"""With room for fewer positions than this, a model does not count as fitting."""

_POOL_BYTES = 2 << 30
_POOL_PER_WEIGHT_BYTE = 4
"""A default pool stops at the larger of these, so that a small model leaves the card to others."""


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0] * _SHARE_OF_FREE)


def with_slots(plan: Plan, limits: Limits, dtype: torch.dtype, free: int) -> Limits:
    """Recurrent state gets a third of what the weights will leave of the `free` memory."""
    share = (free - _weight_bytes(plan, dtype)) // 3
    return limits.with_slots_within(share, state_bytes(plan, dtype)[StateKind.RECURRENT])


def needed_bytes(plan: Plan, limits: Limits, dtype: torch.dtype) -> int:
    blocks = limits.blocks or blocks_for(min(limits.context, _LEAST_CONTEXT))
    kv = KvFootprint(limits, plan, state_bytes(plan, dtype))
    return _weight_bytes(plan, dtype) + _working_bytes(plan, kv) + kv.nbytes(blocks)


def pool_blocks(plan: Plan, limits: Limits, dtype: torch.dtype, free: int) -> int:
    """How many blocks of context to hold, given what is `free` once the weights are loaded."""
    kv = KvFootprint(limits, plan, state_bytes(plan, dtype))
    wanted = kv.ample_blocks(max(_POOL_BYTES, _POOL_PER_WEIGHT_BYTE * _weight_bytes(plan, dtype)))
    return max(min(kv.blocks_within(free - _working_bytes(plan, kv)), wanted), 1)


def _weight_bytes(plan: Plan, dtype: torch.dtype) -> int:
    return sum(tensor.size for tensor in plan.tensors) * dtype.itemsize


def _working_bytes(plan: Plan, kv: KvFootprint) -> int:
    # A table has no inputs, and its length is not the width of any value.
    sides = [side for op in plan.ops if op.inputs for each in op.tensors for side in each.shape]
    widest = max([*sides, *(op.width for op in plan.ops)])
    values = _LIVE_VALUES * kv.limits.rows * widest * torch.float32.itemsize
    slots = kv.limits.slots * kv.block_bytes[StateKind.RECURRENT]
    return values + slots + SAMPLED_AT_ONCE * _SAMPLER_BYTES_PER_LOGIT
