"""Matrix products: dense, and grouped by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shunter.backends.torch.kernels.activations import gated
from shunter.backends.torch.kernels.launch import await_inputs, launch
from shunter.backends.torch.kernels.routing import Groups
from shunter.backends.torch.kernels.tiling import Tiling, choose_tiling
from shunter.plan import Activation


class Layer(NamedTuple):
    """`[out, in]` weights and float32 biases, or a stack of each with one entry per expert."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: Activation | None = None
    """With one, rows alternate between gate and up, and each pair gives one output."""

    @property
    def width(self) -> int:
        return self.weight.shape[-2] // (2 if self.activation else 1)


class Gains(NamedTuple):
    """Factors by token for the outputs of a gated layer. A gain of 0 always gives 0."""

    table: torch.Tensor
    """`[token, group]`. Group 0 is the first `leading` outputs, and the rest are `each` wide."""
    leading: int
    each: int


def linear(x: torch.Tensor, layer: Layer, scale: float = 1.0, split: bool = False) -> torch.Tensor:
    """In float32: a matrix or, with `split`, terms."""
    tiling = _tiling(layer, split)
    terms = x.new_empty((tiling.splits, len(x), layer.width), dtype=torch.float32)
    _launch_dense(x, layer, tiling, terms, scale)
    return terms if split else terms[0]


def gated_linear(
    x: torch.Tensor, layer: Layer, tokens: torch.Tensor, gains: Gains | None
) -> torch.Tensor:
    """In the weights' type, ready for the next product."""
    out = x.new_empty((len(x), layer.width), dtype=layer.weight.dtype)
    _launch_dense(x, layer, _tiling(layer), out, 1.0, tokens, gains)
    return out


def experts(
    x: torch.Tensor, route: torch.Tensor, groups: Groups, first: Layer, down: Layer, scale: float
) -> torch.Tensor:
    """One term for each rank of the route."""
    rows, top_k = len(x), route.shape[1] // 2
    inner = x.new_empty((top_k * rows, first.width), dtype=first.weight.dtype)
    terms = x.new_empty((top_k, rows, down.width), dtype=torch.float32)
    for source, layer, out in (x.to(inner.dtype), first, inner), (inner, down, terms):
        count, outputs, _ = layer.weight.shape
        tiling = _tiling(layer)
        grid = triton.cdiv(top_k * rows, count * tiling.rows), triton.cdiv(outputs, tiling.columns)
        launch(
            _grouped,
            (*grid, count),
            *(source, layer.weight, layer.bias, out, route, *groups, rows, scale),
            ROUTE_STRIDE=route.stride(0),
            TOP_K=top_k,
            **_constants(source, layer, tiling),
        )
    return terms


def _tiling(layer: Layer, may_split: bool = False) -> Tiling:
    outputs, inputs = layer.weight.shape[-2:]
    return choose_tiling(outputs, inputs, layer.weight.dtype, may_split)


def _launch_dense(
    x: torch.Tensor,
    layer: Layer,
    tiling: Tiling,
    out: torch.Tensor,
    scale: float,
    tokens: torch.Tensor | None = None,
    gains: Gains | None = None,
) -> None:
    x = x.to(layer.weight.dtype)
    outputs, inputs = layer.weight.shape
    table, leading, each = gains or (None, 0, 0)
    launch(
        _dense,
        (triton.cdiv(len(x), tiling.rows), triton.cdiv(outputs, tiling.columns), tiling.splits),
        *(x, layer.weight, layer.bias, out, tokens, table, len(x), scale),
        SPAN=triton.cdiv(inputs, tiling.splits * tiling.depth) * tiling.depth,
        SPLITS=tiling.splits,
        LEADING=leading,
        EACH=each,
        **_constants(x, layer, tiling),
    )


def _constants(x: torch.Tensor, layer: Layer, tiling: Tiling) -> dict[str, object]:
    return {
        "X_STRIDE": x.stride(0),
        "OUTPUTS": layer.weight.shape[-2],
        "INPUTS": layer.weight.shape[-1],
        "ACTIVATION": layer.activation and layer.activation.name,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "num_stages": tiling.stages,
        "num_warps": tiling.warps,
    }


@triton.jit(do_not_specialize=["rows"])
def _dense(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    gains: tl.tensor,
    rows: tl.int32,
    scale: tl.float32,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    LEADING: tl.constexpr,
    EACH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One tile of one term. Row tiles are adjacent in the grid, so they share weights in L2."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    unit = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    split = tl.program_id(2)
    live = row < rows
    weight += (column % OUTPUTS).to(tl.int64) * INPUTS
    if gains is not None:
        GROUPS: tl.constexpr = 1 + (OUTPUTS // 2 - LEADING) // EACH
        group = tl.where(unit < LEADING, 0, 1 + (unit - LEADING) // EACH) % GROUPS
        gain = tl.load(gains + tl.load(tokens + row, live, 0)[:, None] * GROUPS + group)
    await_inputs(EARLY)

    RAGGED: tl.constexpr = SPAN * SPLITS != INPUTS
    total = _tile(x + row * X_STRIDE, live, weight, split * SPAN, SPAN, INPUTS, DEPTH, RAGGED)
    if bias is not None:
        total += tl.load(bias + column, (column < OUTPUTS) & (split == 0), 0.0)
    if ACTIVATION is None:
        out += (split * rows + row)[:, None] * OUTPUTS + column
        tl.store(out, total * scale, live[:, None] & (column < OUTPUTS))
    else:
        gate, up = total.reshape(ROWS, COLUMNS // 2, 2).split()
        inner = gated(gate, up, ACTIVATION)
        if gains is not None:
            inner = tl.where(gain == 0, 0.0, inner * gain)
        out += row[:, None] * (OUTPUTS // 2) + unit
        tl.store(out, inner, live[:, None] & (unit < OUTPUTS // 2))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["route"])
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    route: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    scale: tl.float32,
    ROUTE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Some columns of one expert. The grid suits an even load, and the loop takes any other."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    unit = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    expert = tl.program_id(2).to(tl.int64)
    weight += (expert * OUTPUTS + column % OUTPUTS) * INPUTS
    await_inputs(EARLY)

    count = tl.load(counts + expert)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        place = first + tl.arange(0, ROWS)
        live = place < count
        choice = tl.load(members + expert * TOP_K * rows + place, live, 0).to(tl.int64)
        row, rank = choice % rows, choice // rows
        source = x + (choice if ACTIVATION is None else row) * X_STRIDE
        total = _tile(source, live, weight, 0, INPUTS, INPUTS, DEPTH, INPUTS % DEPTH != 0)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + column, column < OUTPUTS, 0.0)
        if ACTIVATION is None:
            total *= tl.load(route + row * ROUTE_STRIDE + TOP_K + rank)[:, None] * scale
            wanted = live[:, None] & (column < OUTPUTS)
            tl.store(out + choice[:, None] * OUTPUTS + column, total, wanted)
        else:
            gate, up = total.reshape(ROWS, COLUMNS // 2, 2).split()
            inner = gated(gate, up, ACTIVATION)
            wanted = live[:, None] & (unit < OUTPUTS // 2)
            tl.store(out + choice[:, None] * (OUTPUTS // 2) + unit, inner, wanted)


@triton.jit
def _tile(
    x: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    start: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Each row of `x` times each row of `weight`, over `SPAN` inputs from `start`, in order."""
    total = tl.zeros((x.shape[0], weight.shape[0]), tl.float32)
    for offset in range(0, SPAN, DEPTH):
        inner = start + offset + tl.arange(0, DEPTH)
        if RAGGED:
            left = tl.load(x[:, None] + inner, live[:, None] & (inner < INPUTS), 0.0)
            right = tl.load(weight + inner[:, None], inner[:, None] < INPUTS, 0.0)
        else:
            left = tl.load(x[:, None] + inner, live[:, None], 0.0)
            right = tl.load(weight + inner[:, None])
        total = tl.dot(left, right, total, input_precision="ieee")
    return total
