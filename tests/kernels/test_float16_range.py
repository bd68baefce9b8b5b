"""Keys, values and weights beyond float16's range, at either end."""

from array import array

import numpy as np
import pytest
import torch
from torch.nn import functional

from shunter.backends.limits import Limits
from shunter.backends.step import Readout, Segment
from shunter.plan import Attention, Embed, Input, Linear, Plan, Tensor
from shunter.settings import Quantization
from tests.kernels.device import apply, backend, every_instruction_set

pytestmark = every_instruction_set

GAINS = [2.0**17, 2.0**-17, 2.0**60, 2.0**-60]
SIZE = 40


def normal(*shape):
    """Nothing is small enough to be a subnormal half, so powers of two change no rounding."""
    values = np.random.default_rng(0).normal(size=shape)
    return np.float32(values + np.copysign(0.01, values))


def attention(keys=1.0, values=1.0, **options):
    """The same function for any gains. Only the second of its two heads takes them."""

    def gained(x, gain):
        return x * Tensor.of(np.repeat([1.0, gain], SIZE))

    x = Input(2 * SIZE)
    operands = gained(x, 1 / keys), gained(x, keys), gained(x, values)
    return Plan(gained(Attention(*operands, SIZE, 0.05, **options), 1 / values))


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("scaled", ["keys", "values"])
@pytest.mark.parametrize("options", [{}, {"window": 21}, {"causal": False}], ids=str)
def test_scaled_keys_and_values_give_the_same_bits(instruction_set, scaled, gain, options):
    rows = normal(150, 2 * SIZE)
    np.testing.assert_array_equal(
        apply(instruction_set, attention(**{scaled: gain}, **options), rows),
        apply(instruction_set, attention(**options), rows),
    )


@pytest.mark.parametrize("gain", GAINS)
def test_scaled_keys_that_hold_the_values_give_the_same_bits(instruction_set, gain):
    def latent(gain):
        x = Input(SIZE)
        k = x * gain
        return Plan(Attention(x * (1 / gain), k, k, SIZE, 0.05, values_in_keys=36) * (1 / gain))

    rows = normal(150, SIZE)
    np.testing.assert_array_equal(
        apply(instruction_set, latent(gain), rows), apply(instruction_set, latent(1.0), rows)
    )


def test_each_token_has_a_scale_of_its_own(instruction_set):
    sizes = np.geomspace(1e-20, 1e20, 150, dtype=np.float32)[:, None]
    rows = np.abs(normal(150, SIZE)) * sizes
    x = Input(SIZE)
    result = apply(instruction_set, Plan(Attention(x * 0.0, x, x, SIZE, 1.0)), rows)
    heads = torch.tensor(rows).double()[None]
    expected = functional.scaled_dot_product_attention(0 * heads, heads, heads, is_causal=True)
    np.testing.assert_allclose(result, expected[0], rtol=1e-3)


def test_a_block_that_is_used_again_forgets_its_scales(instruction_set):
    x = Embed(Tensor.of(np.concatenate([normal(20, SIZE), normal(20, SIZE) * 1e9])))
    plan = Plan(Attention(x, x, x, SIZE, 0.05))
    program = backend(instruction_set).load(plan, Limits(20, 1, 20, blocks=2))

    def rows(first):
        tokens, blocks = array("i", range(first, first + 20)), array("i", [1, 0])
        return (
            program.run([Segment(tokens, 0, 20, 20, blocks, readout=Readout.HIDDEN)])
            .outcomes[0]
            .rows
        )

    before = rows(0)
    assert np.abs(rows(20)).max() > 1e9
    np.testing.assert_array_equal(rows(0), before)


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("quantization", [Quantization.INT8, Quantization.INT4])
def test_scaled_weights_are_quantised_alike(instruction_set, quantization, gain):
    weights, x = normal(70, 64), normal(3, 64)

    def product(gain):
        plan = Plan(Linear(Input(64), Tensor.of(weights * gain)))
        return apply(instruction_set, plan, x, quantization=quantization) / gain

    np.testing.assert_array_equal(product(gain), product(1.0))


def test_a_scaled_table_is_quantised_alike(instruction_set):
    def looked_up(gain):
        plan = Plan(Embed(Tensor.of(normal(70, 64) * gain)))
        cpu = backend(instruction_set, quantization=Quantization.INT8)
        tokens = array("i", range(70))
        segment = Segment(tokens, 0, 70, 70, array("i"), readout=Readout.HIDDEN)
        return cpu.load(plan, Limits(70, 1, 70)).run([segment]).outcomes[0].rows / gain

    np.testing.assert_array_equal(looked_up(2.0**-30), looked_up(1.0))


def test_small_columns_beside_ordinary_ones_are_not_flushed(instruction_set):
    gains = np.repeat(np.float32([1, 2**-20]), 32)
    weights, x = normal(70, 64), normal(3, 64)
    results = [
        apply(
            instruction_set,
            Plan(Linear(Input(64), Tensor.of(weights * by))),
            x / by,
            quantization=Quantization.INT8,
        )
        for by in (gains, 1)
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_does_not_hide_a_weight_that_is_not_finite(instruction_set, bad):
    weights = normal(32, 64)
    weights[3, 5] = bad
    plan = Plan(Linear(Input(64), Tensor.of(weights)))
    result = apply(instruction_set, plan, normal(1, 64), quantization=Quantization.INT8)
    assert not np.isfinite(result[0, 3])
