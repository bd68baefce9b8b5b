"""Sums and norms. The residual stream's sum and the norm after it are one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shunter.backends.torch.kernels.launch import await_inputs, launch


class Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    centred: bool


def add(x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
    """Each of the two is a matrix or terms."""
    total = x.new_empty(x.shape[-2:])
    _launch(x, y, total, None, None)
    return total


def add_and_normalise(
    x: torch.Tensor, y: torch.Tensor, norm: Norm, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    total, normed = x.new_empty(x.shape[-2:]), x.new_empty(x.shape[-2:], dtype=dtype)
    _launch(x, y, total, norm, normed)
    return total, normed


def normalise(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    normed = x.new_empty(x.shape, dtype=dtype)
    _launch(x, None, None, norm, normed)
    return normed


def _launch(
    x: torch.Tensor,
    y: torch.Tensor | None,
    total: torch.Tensor | None,
    norm: Norm | None,
    normed: torch.Tensor | None,
) -> None:
    rows, width = x.shape[-2:]
    weight, bias, epsilon, centred = norm or (None, None, 0.0, False)
    size = width if weight is None else weight.numel()
    lanes = triton.next_power_of_2(size)
    launch(
        _add_norm,
        (rows, width // size),
        *(x, y, total, weight, bias, normed, epsilon),
        X_LAYOUT=_layout(x),
        Y_LAYOUT=None if y is None else _layout(y),
        WIDTH=width,
        SIZE=size,
        CENTRED=centred,
        LANES=lanes,
        num_warps=min(max(lanes // 128, 1), 8),
    )


def _layout(x: torch.Tensor) -> tuple[int, int]:
    """The number of terms, and the stride of rows."""
    return (len(x), x.shape[2]) if x.dim() == 3 else (1, x.stride(0))


@triton.jit
def _add_norm(
    x: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.float32,
    X_LAYOUT: tl.constexpr,
    Y_LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CENTRED: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One head of one row."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    column, live = tl.program_id(1) * SIZE + lane, lane < SIZE
    if weight is not None:
        gain = tl.load(weight + lane, live)
    await_inputs(EARLY)

    values = _sum_terms(x + column, row, live, X_LAYOUT[0], X_LAYOUT[1])
    if y is not None:
        values += _sum_terms(y + column, row, live, Y_LAYOUT[0], Y_LAYOUT[1])
    if total is not None:
        tl.store(total + row * WIDTH + column, values, live)
    if weight is not None:
        if CENTRED:
            values = tl.where(live, values - tl.sum(values) / SIZE, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * gain
        if bias is not None:
            values += tl.load(bias + lane, live)
        tl.store(normed + row * WIDTH + column, values, live)


@triton.jit
def _sum_terms(
    x: tl.tensor, row: tl.tensor, live: tl.tensor, TERMS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    total = tl.load(x + row * STRIDE, live, 0.0)
    for term in tl.static_range(1, TERMS):
        total += tl.load(x + (term * tl.num_programs(0) + row) * STRIDE, live, 0.0)
    return total
