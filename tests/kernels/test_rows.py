"""Norms, activations and attention against PyTorch in double precision."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from shunter.plan import Activate, Activation, Attention, Input, Norm, Plan, Tensor
from shunter.settings import Precision
from tests.kernels.device import apply, every_instruction_set

pytestmark = every_instruction_set


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (Activation.SILU, functional.silu),
        (Activation.GELU, functional.gelu),
        (Activation.GELU_TANH, lambda x: functional.gelu(x, approximate="tanh")),
        (Activation.SIGMOID, torch.sigmoid),
        (Activation.RELU2, lambda x: x.relu().square()),
    ],
)
def test_activations_hold_over_the_whole_range(instruction_set, activation, reference):
    x = np.float32([[*np.linspace(-12, 12, 991), -1e4, -200, -88, -80, 0, 80, 89, 200, 1e4]])
    result = apply(instruction_set, Plan(Activate(Input(x.size), activation)), x)
    np.testing.assert_allclose(result, reference(torch.tensor(x).double()), rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("size", [1, 7, 16, 40, 576])
@pytest.mark.parametrize("centred", [False, True])
def test_norms_of_heads_of_any_size(instruction_set, size, centred):
    rng = np.random.default_rng(size)
    x, weight = np.float32(rng.normal(2, 1, (3, 2 * size))), np.float32(rng.normal(size=size))
    plan = Plan(Norm(Input(2 * size), Tensor.of(weight), 0.01, centred=centred))
    norm = functional.layer_norm if centred else functional.rms_norm
    heads = torch.tensor(x).double().view(3, 2, size)
    expected = norm(heads, [size], torch.tensor(weight).double(), eps=0.01).view(3, -1)
    np.testing.assert_allclose(apply(instruction_set, plan, x), expected, atol=3e-6)


@pytest.mark.parametrize(("length", "head_size"), [(1, 8), (33, 72), (300, 64)])
@pytest.mark.parametrize("window", [None, 1, 65])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_across_pages_and_spans(instruction_set, length, head_size, window, causal):
    rows = np.float32(np.random.default_rng(length).normal(size=(length, 2 * head_size)))
    x = Input(2 * head_size)
    plan = Plan(Attention(x * 0.5, x, x * -2.0, head_size, 0.1, window, causal=causal))
    heads = torch.tensor(rows).double().view(length, 2, head_size).transpose(0, 1)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    mask = (distance.abs() < (window or length)) & ((distance >= 0) | (not causal))
    expected = functional.scaled_dot_product_attention(
        heads / 2, heads, -2 * heads, mask, scale=0.1
    )
    for dtype, tolerance in (Precision.FLOAT32, 1e-5), (Precision.FLOAT16, 1e-2):
        result = apply(instruction_set, plan, rows, dtype=dtype)
        np.testing.assert_allclose(result, expected.transpose(0, 1).flatten(1), atol=tolerance)
