"""The Triton kernels, checked without a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from shunter.backends.torch.plain import PlainBackend
from shunter.settings import Precision, Settings
from tests.torch_backend import offline
from tests.torch_backend.plans import PLANS, encoder, hybrid, mixture, monarch, token_routed
from tests.torch_backend.steps import exercise

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux only")

LEAST_SHARED_MEMORY = 99 * 1024
"""What a program may have on the smallest GPUs that are supported."""


def process(initializer=None):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer)


@pytest.fixture(scope="module")
def interpreter():
    with process(offline.use_interpreter) as pool:
        yield pool


@pytest.fixture(scope="module")
def compiler():
    with process() as pool:
        yield pool


@pytest.mark.parametrize(
    ("build", "dtype", "tolerance"),
    [*((build, "float32", 2e-5) for build in PLANS), (token_routed, "float16", 0.02)],
)
def test_interpreted_kernels_match_the_reference(interpreter, build, dtype, tolerance):
    rows, routes = interpreter.submit(offline.interpret, build, dtype).result()
    reference = PlainBackend(Settings("", dtype=Precision.FLOAT32))
    expected_rows, expected_routes = exercise(reference, build)
    np.testing.assert_allclose(rows, expected_rows, atol=tolerance, rtol=0)
    assert routes == expected_routes


@pytest.mark.parametrize(
    ("build", "dtype", "kernels"),
    [
        (token_routed, "bfloat16", {"_prepare", "_attend", "_merge"}),
        (mixture, "bfloat16", {"_prepare", "_attend", "_merge", "_choose", "_group", "_grouped"}),
        (hybrid, "bfloat16", {"_short_conv", "_delta_rule"}),
        (monarch, "float16", {"_remember", "_mix"}),
        (encoder, "float32", {"_prepare", "_attend"}),
    ],
)
def test_kernels_compile_for_sm_90(compiler, build, dtype, kernels):
    compiled = compiler.submit(offline.compile_for_hopper, build, dtype).result()
    assert {name for name, _, _ in compiled} == {"_dense", "_add_norm", *kernels}
    for _, code, shared_memory in compiled:
        assert code.startswith(b"\x7fELF")
        assert shared_memory <= LEAST_SHARED_MEMORY
