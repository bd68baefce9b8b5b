"""Every weight format against the `gguf` package's reading of the same bytes."""

from array import array

import gguf
import numpy as np
import pytest

from shunter.backends.limits import Limits
from shunter.backends.step import Readout, Segment
from shunter.plan import DType, Embed, Input, Linear, Plan, Tensor
from shunter.settings import Quantization
from tests.kernels.device import apply, backend, every_instruction_set, stored

ROWS, COLUMNS = 45, 512
QUANTISED = [dtype for dtype in DType if dtype.quantised]
HALVES_AT = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
every_format = pytest.mark.parametrize("dtype", QUANTISED, ids=lambda dtype: dtype.name)


def weights(dtype):
    """Random blocks, but for rows of the extreme codes and scales. Also gguf's values for them."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(
        0, 256, (ROWS, COLUMNS // dtype.block_values, dtype.block_bytes), np.uint8
    )
    for row, byte in enumerate([0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88]):
        blocks[row] = byte
    for at in HALVES_AT[dtype.name]:
        halves = rng.normal(size=(*blocks.shape[:2], 1)).astype(np.float16)
        halves[6], halves[7], halves[8] = 65504, -6e-8, 0
        blocks[..., at : at + 2] = halves.view(np.uint8)
    if dtype is DType.MXFP4:
        blocks[..., 0] = rng.integers(120, 135, blocks.shape[:2])
        blocks[6:9, :, 0] = [[200], [1], [0]]
    data = blocks.reshape(ROWS, -1)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[dtype.name])
    return stored(data, dtype, (ROWS, COLUMNS)), values


def exactly_quantisable(count):
    """Integers that the activations' quantiser keeps, many of them at its bounds."""
    x = np.random.default_rng(count).integers(-63, 64, (count, COLUMNS))
    extremes = [(127, 0), (-127, 0), (0, 127), (127, -127), (64, 63), (-64, -63)]
    for row, pair in zip(x[::2], extremes, strict=False):
        row[:] = pair * (COLUMNS // 2)
    x[:, 0::32], x[:, 1::32] = 127, 0
    return x


@every_instruction_set
@every_format
def test_rows_decode_exactly(instruction_set, dtype):
    table, values = weights(dtype)
    program = backend(instruction_set).load(Plan(Embed(table)), Limits(ROWS, 1, ROWS))
    segment = Segment(array("i", range(ROWS)), 0, ROWS, ROWS, array("i"), readout=Readout.HIDDEN)
    np.testing.assert_array_equal(program.run([segment]).outcomes[0].rows, values)


@every_instruction_set
@every_format
@pytest.mark.parametrize("count", [1, 2, 13, 101])
def test_products_are_exact_at_the_extremes(instruction_set, dtype, count):
    weight, values = weights(dtype)
    x = exactly_quantisable(count)
    result = apply(instruction_set, Plan(Linear(Input(COLUMNS), weight)), x)
    error = np.abs(result - x @ values.astype(np.float64).T)
    assert (error <= 1e-6 * (np.abs(x) @ np.abs(values).T) + 1e-35).all()


@every_instruction_set
@pytest.mark.parametrize("sign", [1, -1])
def test_pairs_that_round_up_together_do_not_saturate(instruction_set, sign):
    weight, values = weights(DType.Q8_0)
    x = np.full((1, COLUMNS), sign * 63.5)  # Each rounds to 64, and a pair to the bound of 128.
    result = apply(instruction_set, Plan(Linear(Input(COLUMNS), weight)), x)
    np.testing.assert_allclose(result[0, 2], sign * 64 * values[2].sum(dtype=np.float64), rtol=1e-5)


@every_instruction_set
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.BF16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(("count", "columns"), [(1, 1), (3, 37), (5, 64), (8, 33), (101, 130)])
def test_float_products_of_any_shape(instruction_set, dtype, count, columns):
    rng = np.random.default_rng(columns)
    kind = gguf.GGMLQuantizationType[dtype.name]
    data = gguf.quantize(rng.normal(size=(ROWS, columns)).astype(np.float32), kind)
    x, bias = rng.normal(size=(count, columns)).astype(np.float32), rng.normal(size=ROWS)
    plan = Plan(Linear(Input(columns), stored(data, dtype, (ROWS, columns)), Tensor.of(bias)))
    expected = x @ gguf.dequantize(data, kind).astype(np.float64).T + bias
    np.testing.assert_allclose(apply(instruction_set, plan, x), expected, atol=3e-7 * columns)


@every_instruction_set
@pytest.mark.parametrize(("quantization", "peer"), [("int8", "Q8_0"), ("int4", "Q4_1")])
def test_quantising_at_load_loses_no_more_than_gguf_s_quantiser(
    instruction_set, quantization, peer
):
    values = np.random.default_rng(1).standard_t(5, (ROWS, COLUMNS)).astype(np.float32)
    values[0], values[1] = 0, 3
    plan = Plan(Linear(Input(COLUMNS), Tensor.of(values)))
    ours = apply(instruction_set, plan, np.eye(COLUMNS), quantization=Quantization(quantization)).T
    kind = gguf.GGMLQuantizationType[peer]
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert 0 < np.square(ours - values).sum() <= 1.001 * np.square(theirs - values).sum()
