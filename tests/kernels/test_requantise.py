"""Quantising at load."""

from array import array
from unittest import mock

import numpy as np
import pytest

from shunter.backends.cpu import _native
from shunter.backends.cpu.formats import Formats
from shunter.backends.limits import Limits
from shunter.backends.step import Readout, Segment
from shunter.checkpoints import dummy_checkpoint
from shunter.models import build_model
from shunter.plan import DType, Embed, Plan, Tensor
from shunter.settings import Quantization
from tests.kernels.device import backend, every_instruction_set
from tests.support.models import CONFIGS

ROWS, COLUMNS = 45, 512
VALUES = np.random.default_rng(1).standard_t(5, (ROWS, COLUMNS)).astype(np.float32)
LLAMA_CPP_ERRORS = {"Q8_0": 1.837, "Q5_0": 114.9, "Q4_K": 272.41, "Q5_K": 69.842, "Q6_K": 18.268}
"""The sums of squares that llama.cpp's quantisers lose of VALUES."""
every_target = pytest.mark.parametrize("name", LLAMA_CPP_ERRORS)


def quantised(instruction_set, name, values):
    with mock.patch.object(Formats, "of", return_value=DType[name]):
        plan = Plan(Embed(Tensor.of(values)))
        program = backend(instruction_set).load(plan, Limits(ROWS, 1, ROWS))
    segment = Segment(array("i", range(ROWS)), 0, ROWS, ROWS, array("i"), readout=Readout.HIDDEN)
    return program.run([segment]).outcomes[0].rows


@every_target
def test_it_loses_no_more_than_llama_cpp_s_quantiser(name):
    first, *others = (quantised(each, name, VALUES) for each in _native.instruction_sets())
    assert 0 < np.square(first - VALUES).sum() <= 1.001 * LLAMA_CPP_ERRORS[name]
    for other in others:
        np.testing.assert_array_equal(other, first)


@every_instruction_set
@every_target
def test_constant_and_one_sided_rows_are_kept(instruction_set, name):
    values = VALUES.copy()
    values[0], values[1], values[2], values[3], values[4] = (
        0,
        3,
        -3,
        abs(values[3]),
        -abs(values[4]),
    )
    values[5], values[5, 100] = 0, -7
    errors = abs(quantised(instruction_set, name, values) - values)
    assert (errors[[0, 1, 2, 5]] <= 0.01 * abs(values[[0, 1, 2, 5]]).max(1, keepdims=True)).all()
    assert (errors.max(1) <= abs(values).max(1) / 8).all()


@every_target
@pytest.mark.parametrize("gain", [2.0**-100, 2.0**-20, 2.0**-12, 2.0**-8, 2.0**30, 2.0**100])
def test_the_size_of_the_weights_hardly_matters(name, gain):
    restored = quantised(_native.instruction_sets()[0], name, VALUES * gain) / gain
    assert np.square(restored - VALUES).sum() <= 1.1 * LLAMA_CPP_ERRORS[name]


@pytest.mark.parametrize(
    ("width", "plain", "down", "values"),
    [(256, "Q4_K", "Q5_K", "Q6_K"), (64, "Q5_0", "Q5_0", "Q8_0"), (48, "BF16", "BF16", "BF16")],
)
def test_int4_spends_bits_where_errors_cost_most(width, plain, down, values):
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "head_dim": width // 4}
    plan = build_model(dummy_checkpoint(CONFIGS["qwen3-moe"] | sizes)).plan
    formats = Formats(plan, Quantization.INT4)
    matrices = [tensor for tensor in plan.tensors if len(tensor.shape) == 2]
    assert {tensor.name.split(".")[-2]: formats.of(tensor).name for tensor in matrices} == {
        **dict.fromkeys(["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj"], plain),
        "down_proj": down,
        "v_proj": values,
        "embed_tokens": values,
        "gate": "BF16",
    }
