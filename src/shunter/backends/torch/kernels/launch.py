"""How every kernel is started."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Contraction is off, so that the compiler cannot round two rows of a tile differently."""
    early = starts_early()
    kernel[grid](*arguments, **constants, EARLY=early, launch_pdl=early, enable_fp_fusion=False)


@cache
def starts_early() -> bool:
    """From Hopper on, a kernel can be set up while the one before it is still running."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Every program must call this. Before it, only weights and the batch may be read."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
