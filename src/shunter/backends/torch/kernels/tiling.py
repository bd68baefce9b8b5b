"""How a matrix product is cut up. It depends on the weights alone."""

from typing import NamedTuple

import torch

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
    prefetch: int = 0


def choose_tiling(outputs: int, inputs: int, dtype: torch.dtype, may_split: bool) -> Tiling:
    splits = 4 if may_split and outputs <= 16 * _PROGRAMS and inputs >= 512 else 1
    if dtype is torch.float32:
        return Tiling(32, 32, 32, splits, stages=2)
    columns = 64 if outputs * splits >= 64 * _PROGRAMS else 32
    return Tiling(64, columns, 128 if inputs >= 128 else 32, splits, stages=3)
