"""How the heavy kernels cut up their work. It depends on the model alone, never on the batch."""

from typing import NamedTuple

import torch
import triton

_PROGRAMS = 128
"""About one for each multiprocessor of a large GPU. Decoding needs them all to pull weights."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int = 1
    """Into how many terms the inner dimension is divided."""
    stages: int = 4
    warps: int = 4


def choose_tiling(outputs: int, inputs: int, dtype: torch.dtype, may_split: bool) -> Tiling:
    splits = 4 if may_split and outputs <= 16 * _PROGRAMS and inputs >= 512 else 1
    if dtype is torch.float32:
        return Tiling(32, 32, 32, splits, stages=2)
    columns = 64 if outputs * splits >= 64 * _PROGRAMS else 32
    return Tiling(64, columns, 128 if inputs >= 128 else 32, splits, stages=3)


class AttentionTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    parts: int
    """How many programs share one query's keys."""


def choose_attention_tiling(
    group: int, head_size: int, dtype: torch.dtype, causal: bool
) -> AttentionTiling:
    queries = max(triton.next_power_of_2(group), 16)
    parts = 8 if causal else 1  # An encoder never decodes, so its rows alone fill the GPU.
    if dtype is torch.float32:
        return AttentionTiling(queries, 32, 4, 1, parts)
    return AttentionTiling(queries, 64 if head_size <= 128 else 32, 4, 3, parts)
