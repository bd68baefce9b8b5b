"""The fixed mixture of positions, over inputs that lie in blocks."""

import torch
import triton
import triton.language as tl

from shunter.backends.step import BLOCK_SIZE
from shunter.backends.torch.batch import Rows
from shunter.backends.torch.kernels.launch import await_inputs, launch

_BLOCK = tl.constexpr(BLOCK_SIZE)


def position_mix(
    x: torch.Tensor,
    matrices: torch.Tensor,
    taps: torch.Tensor,
    cache: torch.Tensor,
    rows: Rows,
    block_tables: torch.Tensor,
) -> torch.Tensor:
    count, width = x.shape
    heads, context, _ = matrices.shape
    launch(
        _remember,
        (count,),
        *(x, cache, rows.cell, rows.remaining),
        STRIDE=x.stride(0),
        WIDTH=width,
        LANES=triton.next_power_of_2(width),
    )
    out = x.new_empty(x.shape)
    launch(
        _mix,
        (count, heads),
        *(cache, matrices, taps, out, block_tables),
        *(rows.position, rows.remaining, rows.table_start),
        WIDTH=width,
        SIZE=width // heads,
        CONTEXT=context,
        TAPS=taps.shape[1],
        LANES=triton.next_power_of_2(width // heads),
        POSITIONS=64,
    )
    return out


@triton.jit
def _remember(
    x: tl.tensor,
    cache: tl.tensor,
    cells: tl.tensor,
    remaining: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, column = tl.program_id(0), tl.arange(0, LANES)
    live = (column < WIDTH) & (tl.load(remaining + row) > 0)
    cache += tl.load(cells + row).to(tl.int64) * WIDTH
    tl.store(cache + column, tl.load(x + row * STRIDE + column, live), live)


@triton.jit
def _mix(
    cache: tl.tensor,
    matrices: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    remaining: tl.tensor,
    table_start: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CONTEXT: tl.constexpr,
    TAPS: tl.constexpr,
    LANES: tl.constexpr,
    POSITIONS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One head of one row."""
    await_inputs(EARLY)
    row, head = tl.program_id(0), tl.program_id(1)
    if tl.load(remaining + row) == 0:
        return
    own = tl.load(positions + row)
    block_tables += tl.load(table_start + row)
    column, live = head * SIZE + tl.arange(0, LANES), tl.arange(0, LANES) < SIZE
    total = tl.zeros((POSITIONS, LANES), tl.float32)
    for base in range(0, own + 1, POSITIONS):
        position = base + tl.arange(0, POSITIONS)
        seen = position <= own
        cell = tl.load(block_tables + position // _BLOCK, seen, 0) + position % _BLOCK
        present = seen[:, None] & live
        x = tl.load(cache + cell.to(tl.int64)[:, None] * WIDTH + column, present, 0.0)
        share = tl.load(matrices + (head * CONTEXT + own) * CONTEXT + position, seen, 0.0)
        tap = (TAPS - 1 - own + position)[:, None]
        near = tl.load(taps + column * TAPS + tap, present & (tap >= 0), 0.0)
        total += (share[:, None] + near) * x
    tl.store(out + row * WIDTH + column, tl.sum(total, 0), live)
