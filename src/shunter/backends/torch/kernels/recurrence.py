"""The mixers with slot state. A segment's first row leads: its programs walk the whole segment."""

import torch
import triton
import triton.language as tl

from shunter.backends.torch.batch import Rows
from shunter.backends.torch.kernels.launch import await_inputs, launch

_CONV_COLUMNS = 128
_VALUE_COLUMNS = 32


def short_conv(
    x: torch.Tensor, taps: torch.Tensor, state: torch.Tensor, rows: Rows
) -> torch.Tensor:
    count, width = x.shape
    out = x.new_empty(x.shape)
    launch(
        _short_conv,
        (count, triton.cdiv(width, _CONV_COLUMNS)),
        *(x, taps, state, out, rows.position, rows.before, rows.remaining, rows.slot),
        STRIDE=x.stride(0),
        WIDTH=width,
        KEPT=taps.shape[1] - 1,
        ROWS=max(triton.next_power_of_2(taps.shape[1]), 16),
        COLUMNS=_CONV_COLUMNS,
    )
    return out


def delta_rule(
    inputs: list[torch.Tensor],
    rate: torch.Tensor,
    decay_bias: torch.Tensor,
    key_head_of: torch.Tensor,
    state: torch.Tensor,
    rows: Rows,
) -> torch.Tensor:
    """`inputs` are q, k, v, decay and strength."""
    _, heads, key_size, value_size = state.shape
    out = inputs[2].new_empty(inputs[2].shape)
    launch(
        _delta_rule,
        (len(out), heads, triton.cdiv(value_size, _VALUE_COLUMNS)),
        *(*inputs, rate, decay_bias, key_head_of, state, out),
        *(rows.position, rows.before, rows.remaining, rows.slot),
        STRIDES=tuple(each.stride(0) for each in inputs),
        HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        LANES=triton.next_power_of_2(key_size),
        COLUMNS=_VALUE_COLUMNS,
    )
    return out


@triton.jit
def _short_conv(
    x: tl.tensor,
    taps: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    remaining: tl.tensor,
    slots: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(remaining + row)
    if (count == 0) | (tl.load(before + row) > 0):
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    lane, live = tl.arange(0, ROWS)[:, None], column < WIDTH
    x += row * STRIDE + column
    state += tl.load(slots + row).to(tl.int64) * KEPT * WIDTH + column
    resumed = tl.load(positions + row) > 0

    for first in range(0, count, ROWS):
        wanted = live & (first + lane < count)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(KEPT + 1):
            offset = first + lane + tap - KEPT
            value = _conv_input(x, state, offset, wanted, resumed, STRIDE, WIDTH, KEPT)
            total += value * tl.load(taps + column * (KEPT + 1) + tap, live)
        tl.store(out + (row + first + lane) * WIDTH + column, total, wanted)

    keep = live & (lane < KEPT)
    newest = _conv_input(x, state, count - KEPT + lane, keep, resumed, STRIDE, WIDTH, KEPT)
    tl.debug_barrier()  # Other threads may not have read what this one is about to replace.
    tl.store(state + lane * WIDTH, newest, keep)


@triton.jit
def _conv_input(
    x: tl.tensor,
    state: tl.tensor,
    offset: tl.tensor,
    wanted: tl.tensor,
    resumed: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """Rows by their offset in the segment. Negative ones are in the state."""
    old = tl.load(state + (KEPT + offset) * WIDTH, wanted & (offset < 0) & resumed, 0.0)
    return tl.where(offset < 0, old, tl.load(x + offset * STRIDE, wanted & (offset >= 0), 0.0))


@triton.jit
def _delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    rates: tl.tensor,
    decay_biases: tl.tensor,
    key_head_of: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    remaining: tl.tensor,
    slots: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Some value columns of one head, whose part of S stays in registers throughout."""
    await_inputs(EARLY)
    first, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(remaining + first)
    if (count == 0) | (tl.load(before + first) > 0):
        return
    lane = tl.arange(0, LANES)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_value = lane < KEY_SIZE, column < VALUE_SIZE
    key_lane = tl.load(key_head_of + head) * KEY_SIZE + lane
    rate, decay_bias = tl.load(rates + head), tl.load(decay_biases + head)
    state += (tl.load(slots + first).to(tl.int64) * HEADS + head) * KEY_SIZE * VALUE_SIZE
    state += lane * VALUE_SIZE + column
    memory = tl.load(state, in_key & in_value & (tl.load(positions + first) > 0), 0.0)

    for row in range(first, first + count):
        query = _unit(tl.load(q + row * STRIDES[0] + key_lane, in_key, 0.0)) * KEY_SIZE**-0.5
        key = _unit(tl.load(k + row * STRIDES[1] + key_lane, in_key, 0.0))
        value = tl.load(v + row * STRIDES[2] + head * VALUE_SIZE + column, in_value, 0.0)
        memory *= tl.exp(rate * _softplus(tl.load(decay + row * STRIDES[3] + head) + decay_bias))
        surprise = value - tl.sum(key * memory, 0, keep_dims=True)
        memory += key * (tl.sigmoid(tl.load(strength + row * STRIDES[4] + head)) * surprise)
        recalled = tl.sum(query * memory, 0, keep_dims=True)
        tl.store(out + (row * HEADS + head) * VALUE_SIZE + column, recalled, in_value)
    tl.store(state, memory, in_key & in_value)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + small) would lose a small value's digits, so a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
