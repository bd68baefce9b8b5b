"""A vision tower as a family writes it: short plans, with NumPy to move rows about between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from shunter.plan import Floats, Plan
from shunter.vision.tiling import Size, Tiling

Grid = Floats
"""A tile as `[height, width, channels]`: pixels at first, and later a vector for each patch."""
Forward = Callable[[Floats, Sequence[int], int], Floats]
"""A loaded plan. It is given rows, the lengths of runs that attend together, and their columns."""


def on_patches(forward: Forward, grid: Grid) -> Grid:
    """Every patch sees the whole tile."""
    height, width, channels = grid.shape
    return forward(grid.reshape(-1, channels), [height * width], width).reshape(height, width, -1)


def on_squares(side: int, forward: Forward, grid: Grid) -> Grid:
    """The patches of each square are laid end to end, and become one."""
    joined = squares(grid, side)
    return on_patches(forward, joined.reshape(*joined.shape[:2], -1))


def on_means(side: int, forward: Forward, grid: Grid) -> Grid:
    """Each square becomes the mean of its patches."""
    return on_patches(forward, means(grid, side))


def within_squares(side: int, forward: Forward, grid: Grid) -> Grid:
    """Every patch sees only its own square."""
    windows = squares(grid, side)
    count = windows.shape[0] * windows.shape[1]
    rows = forward(windows.reshape(-1, grid.shape[2]), [side * side] * count, side)
    return rows.reshape(windows.shape).swapaxes(1, 2).reshape(grid.shape)


def squares(grid: Grid, side: int) -> Floats:
    """`[down, across, side, side, channels]`."""
    height, width, channels = grid.shape
    return grid.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)


def means(grid: Grid, side: int) -> Grid:
    """Of each square. NumPy's own mean promises no order for its sum."""
    patches = (grid[y::side, x::side] for y in range(side) for x in range(side))
    return reduce(np.add, patches) / np.float32(side * side)


@dataclass(frozen=True, slots=True)
class Stage:
    """Other requests wait while a stage runs, so it should be about one layer."""

    plan: Plan
    apply: Callable[[Forward, Grid], Grid] = on_patches
    patches_per_row: int = 1
    """At least. Memory is set aside for the most rows that this leaves."""


@dataclass(frozen=True, slots=True)
class Vision:
    """All that a family says about images."""

    placeholder: str
    """The token that each encoded row replaces."""
    choose_tiling: Callable[[Size, bool], Tiling]
    """Given the image's size, and whether it is to be seen in full detail."""
    resampling: int
    """The filter, by Pillow's number."""
    levels: Floats
    """`[256, 3]`: what the tower is given for each level of red, green and blue."""
    patch_size: int
    stages: Sequence[Stage]
    marker: str = ""
    """What a template writes for an image, if that is not one placeholder."""
    max_patches: int = 4096
    """In one tile."""
    max_span: int = 0
    """The most rows of one image, for a text model that attends in both directions within it."""
