"""Blocks of every GGUF type, with random and extreme values, and an independent reading of them."""

import gguf
import numpy as np

from shunter.plan import DType

GGUF_TYPES = [dtype for dtype in DType if dtype.integer]
BEYOND_THE_PACKAGE = (DType.Q1_0, DType.Q2_0)
"""test_tensor_types.py holds our own reading of these to llama.cpp's."""

_HALVES_AT = {
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **dict.fromkeys(["IQ1_M", "MXFP4", "NVFP4"], ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
"""Where a block keeps its scales, if not at its start. Random bytes would make some infinite."""
_FILLS = [0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88]
_SCALES = np.array([0.01, -1, 0, -6e-8, 65504, -65504], np.float16)
_EXPONENTS = np.array([120, 127, 0, 1, 2, 200], np.uint8)


def extreme_blocks(dtype, columns, random_rows=3):
    """For each extreme scale, rows of each extreme code and rows of random ones."""
    shape = (len(_SCALES), len(_FILLS) + random_rows, columns // dtype.block_values)
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (*shape, dtype.block_bytes), np.uint8)
    blocks[:, : len(_FILLS)] = np.array(_FILLS)[:, None, None]

    def halves():
        scales = np.broadcast_to(_SCALES[:, None, None], shape).copy()
        scales[0] = rng.normal(size=shape[1:])
        return scales[..., None]

    for at in _HALVES_AT.get(dtype.name, (0,)):
        blocks[..., at : at + 2] = halves().view(np.uint8)
    if dtype is DType.MXFP4:
        blocks[..., 0] = _EXPONENTS[:, None, None]
        blocks[0, ..., 0] = rng.integers(120, 135, shape[1:])
    if dtype is DType.IQ1_M:  # Its float16 is in the high nibbles of four bytes.
        nibbles = halves().view(np.uint16) >> np.array([0, 4, 8, 12]) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    return blocks.reshape(shape[0] * shape[1], -1)


def dequantised(data, dtype):
    if dtype in BEYOND_THE_PACKAGE:
        return dtype.floats(data)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[dtype.name])
