"""Each GGUF type, from the file to a product, against the `gguf` package's dequantisation."""

import gguf
import numpy as np
import pytest

from shunter.backends.limits import Limits
from shunter.backends.selection import choose_backend
from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.gguf_file import read_gguf
from shunter.models import build_model
from shunter.plan import DType, Input, Linear, Plan
from shunter.settings import BackendChoice, Precision, Settings
from tests.checkpoints.gguf_files import rewrite_gguf, write_gguf
from tests.support.models import BACKENDS, GGUF_FILES, tiny_gguf

Type = gguf.GGMLQuantizationType
COLUMNS = 512

FLOAT16_FIELDS = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
"""Where each type's block keeps its scales, which random bytes would make infinite."""
SCALES = np.array([0.01, -1, 0, 6e-8, 65504, -65504], np.float16)
EXPONENTS = np.array([120, 127, 0, 1, 2, 220], np.uint8)


def extreme_blocks(name):
    """For each extreme scale, rows of random codes and rows of each extreme code."""
    dtype = DType[name]
    shape = (len(SCALES), 9, COLUMNS // dtype.block_values, dtype.block_bytes)
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    blocks[:, :6] = np.array([0x00, 0xFF, 0x80, 0x7F, 0x88, 0x77])[:, None, None]
    for offset in FLOAT16_FIELDS[name]:
        blocks[..., offset : offset + 2] = SCALES.view(np.uint8).reshape(-1, 1, 1, 2)
    if name == "MXFP4":
        blocks[..., 0] = EXPONENTS[:, None, None]
    return blocks.reshape(shape[0] * shape[1], -1)


def extreme_floats(name):
    values = np.random.default_rng(0).uniform(-1, 1, (len(SCALES), COLUMNS)) * SCALES[:, None]
    return gguf.quantize(values.astype(np.float32), Type[name])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *FLOAT16_FIELDS])
def test_product_uses_exactly_the_stored_values(name, backend, tmp_path):
    data = extreme_blocks(name) if name in FLOAT16_FIELDS else extreme_floats(name)
    path = write_gguf(tmp_path / "m.gguf", "llama", {}, [("w", data, Type[name])])
    weight = gguf.dequantize(data, Type[name]).astype(np.float64)
    # These survive rounding to 8 bits. The first read out each weight; the rest sum
    # products of the largest codes.
    patterns = [[1, 0], [0, -1], [1, -1], [-1, 1]]
    rows = np.vstack([np.eye(COLUMNS), np.tile(patterns, COLUMNS // 2)]).astype(np.float32)

    plan = Plan(Linear(Input(COLUMNS), read_gguf(path).tensors["w"]))
    settings = Settings("", backend=BackendChoice(backend), dtype=Precision.FLOAT32)
    chosen = choose_backend(settings, plan, Limits(len(rows), 1, len(rows)))
    product = chosen.load_function(plan, len(rows))(rows, [len(rows)])

    size = np.outer(abs(rows).sum(1), abs(weight).max(1))
    assert (abs(product - rows @ weight.T) <= 2e-6 * size + 1e-36).all()


@pytest.mark.parametrize("file", GGUF_FILES)
def test_quantised_rows_are_rearranged_like_float_ones(file, tmp_path):
    quantised, restored = [], []
    for tensor in gguf.GGUFReader(tiny_gguf(file)).tensors:
        if tensor.tensor_type == Type.BF16:
            blocks = gguf.quantize(gguf.dequantize(tensor.data, Type.BF16), Type.Q5_1)
            quantised.append((tensor.name, blocks, Type.Q5_1))
            restored.append((tensor.name, gguf.dequantize(blocks, Type.Q5_1), Type.F32))
    ours, expected = (
        build_model(open_checkpoint(rewrite_gguf(tiny_gguf(file), tmp_path / name, None, tensors)))
        for name, tensors in [("quantised.gguf", quantised), ("restored.gguf", restored)]
    )
    assert ours.plan.head.dtype is DType.Q5_1
    for one, other in zip(ours.plan.tensors, expected.plan.tensors, strict=True):
        np.testing.assert_array_equal(one.floats(), other.floats())
