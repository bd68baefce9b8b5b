"""Chooses each row's experts, and lists each expert's rows.

A route is a float32 matrix: each row's `top_k` experts, and then their weights.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shunter.backends.torch.kernels.launch import await_inputs, launch


class Groups(NamedTuple):
    members: torch.Tensor
    """For each expert, the choices that fell on it, as rank * rows + row."""
    counts: torch.Tensor


def choose(logits: torch.Tensor, top_k: int, renormalise: bool) -> torch.Tensor:
    rows, experts = logits.shape
    route = logits.new_empty((rows, 2 * top_k))
    launch(
        _choose,
        (rows,),
        *(logits, route),
        STRIDE=logits.stride(0),
        EXPERTS=experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        LANES=triton.next_power_of_2(experts),
        num_warps=1,
    )
    return route


def group(route: torch.Tensor, remaining: torch.Tensor, experts: int) -> Groups:
    """Rows of padding are left out, so that they cause no expert to be read."""
    rows, top_k = len(route), route.shape[1] // 2
    groups = Groups(remaining.new_empty((experts, top_k * rows)), remaining.new_empty(experts))
    launch(
        _group,
        (experts,),
        *(route, remaining, *groups, rows),
        STRIDE=route.stride(0),
        TOP_K=top_k,
        LANES=512,
    )
    return groups


@triton.jit
def _choose(
    logits: tl.tensor,
    route: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, expert = tl.program_id(0), tl.arange(0, LANES)
    scores = tl.load(logits + row * STRIDE + expert, expert < EXPERTS, -float("inf"))
    rank = tl.full((LANES,), TOP_K, tl.int32)
    for place in range(TOP_K):
        free = (rank == TOP_K) & (expert < EXPERTS)
        best = tl.max(tl.where(free, scores, -float("inf")))
        # "Not below" holds for NaN too, so even a broken row names real experts.
        winner = tl.min(tl.where(free & ~(scores < best), expert, LANES))
        rank = tl.where(expert == winner, place, rank)
    chosen = rank < TOP_K
    shares = tl.exp(scores - tl.max(scores))
    shares /= tl.sum(tl.where(chosen, shares, 0.0) if RENORMALISE else shares)
    route += row * 2 * TOP_K + rank
    tl.store(route, expert.to(tl.float32), chosen)
    tl.store(route + TOP_K, shares, chosen)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["route"])
def _group(
    route: tl.tensor,
    remaining: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    expert = tl.program_id(0)
    count = 0
    for first in range(0, TOP_K * rows, LANES):
        choice = first + tl.arange(0, LANES)
        row, rank = choice % rows, choice // rows
        chosen = tl.load(route + row * STRIDE + rank, rank < TOP_K, -1.0)
        mine = (chosen == expert) & (tl.load(remaining + row) > 0)
        place = count + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(members + expert * TOP_K * rows + place, choice, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)
