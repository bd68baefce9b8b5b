"""What the mixers remember between steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import torch

from shunter.backends.base import Capacity
from shunter.backends.step import BLOCK_SIZE
from shunter.plan import Attention, DeltaRule, Op, Plan, PositionMix, ShortConv


class State:
    """One tensor for each mixer, indexed by cell if it is paged and by slot if not.

    Attention     [cell, key or value, head, column]
    PositionMix   [cell, column]
    ShortConv     [slot, earlier row, column], oldest first
    DeltaRule     [slot, value head, key column, value column]

    Nothing is cleared: what a sequence has not written itself may hold anything, even NaN.
    """

    def __init__(
        self,
        plan: Plan,
        cells: int,
        slots: int,
        dtype: torch.dtype,
        device: torch.device,
        scratch: bool = False,
    ) -> None:
        """As `scratch`, cells outlive no operation, so operations of one shape share theirs."""

        def allocate(shape: tuple[int, ...], stored: torch.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=stored, device=device)

        self.device = device
        self.dtype = dtype
        self._slotted = {
            op: allocate((max(slots, 1), *shape), torch.float32) for op, shape in _slotted(plan)
        }
        pool = cache(allocate) if scratch else allocate
        self._paged = {op: pool((cells, *shape), kind) for op, shape, kind in _paged(plan, dtype)}

    @staticmethod
    def of_program(
        plan: Plan, capacity: Capacity, blocks: int, dtype: torch.dtype, device: torch.device
    ) -> State:
        cells = capacity.rows if plan.bidirectional else blocks * BLOCK_SIZE
        return State(plan, cells, capacity.slots, dtype, device, scratch=plan.bidirectional)

    def __getitem__(self, op: Op) -> torch.Tensor:
        return self._paged[op] if op in self._paged else self._slotted[op]

    def copy_slot(self, source: int, target: int) -> None:
        for slots in self._slotted.values():
            slots[target] = slots[source]


def page_bytes(plan: Plan, dtype: torch.dtype) -> int:
    cell = sum(math.prod(shape) * stored.itemsize for _, shape, stored in _paged(plan, dtype))
    return BLOCK_SIZE * cell


def slot_bytes(plan: Plan) -> int:
    return sum(math.prod(shape) for _, shape in _slotted(plan)) * torch.float32.itemsize


def _paged(plan: Plan, dtype: torch.dtype) -> Iterator[tuple[Op, tuple[int, ...], torch.dtype]]:
    for op in plan.ops:
        if isinstance(op, Attention):
            yield op, (2, op.k.width // op.head_size, op.head_size), dtype
        elif isinstance(op, PositionMix):
            yield op, (op.width,), torch.float32


def _slotted(plan: Plan) -> Iterator[tuple[Op, tuple[int, ...]]]:
    for op in plan.ops:
        if isinstance(op, ShortConv):
            yield op, (op.taps.shape[1] - 1, op.width)
        elif isinstance(op, DeltaRule):
            yield op, (len(op.key_head_of), op.key_size, op.value_size)
