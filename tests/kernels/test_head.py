"""The output head: in an 8-bit model, whose input has outliers, and with a soft cap."""

from array import array

import gguf
import numpy as np

from shunter.backends.limits import Limits
from shunter.backends.step import Embeddings, Readout, Segment
from shunter.plan import DType, Input, Linear, Plan, Tensor
from tests.kernels.device import apply, backend, every_instruction_set, stored

TOKENS, WIDTH, ROWS = 45, 512, 40

_rng = np.random.default_rng(0)
_DATA = gguf.quantize(_rng.normal(size=(TOKENS, WIDTH)), gguf.GGMLQuantizationType.Q8_0)
HEAD = stored(_DATA, DType.Q8_0, (TOKENS, WIDTH))
HIDDEN = _rng.normal(size=(ROWS, WIDTH)).astype(np.float32)
HIDDEN[np.arange(ROWS), _rng.integers(0, WIDTH, ROWS)] = 100  # In other groups from row to row.


def logits(instruction_set, rows, head=HEAD, softcap=None):
    count, plan = len(rows), Plan(Input(rows.shape[1]), head, softcap)
    program = backend(instruction_set).load(plan, Limits(count, 1, count))
    segment = Segment(array("i"), 0, count, count, array("i"), readout=Readout.LOGITS)
    segment.embeddings = [Embeddings(0, rows)]
    return program.run([segment]).outcomes[0].rows


@every_instruction_set
def test_an_outlier_costs_the_head_far_less_than_it_costs_a_plain_product(instruction_set):
    exact = HIDDEN.astype(np.float64) @ gguf.dequantize(_DATA, gguf.GGMLQuantizationType.Q8_0).T
    plain = apply(instruction_set, Plan(Linear(Input(WIDTH), HEAD)), HIDDEN)
    refined = logits(instruction_set, HIDDEN)
    assert np.square(refined - exact).sum() < np.square(plain - exact).sum() / 20


@every_instruction_set
def test_a_row_s_logits_ignore_where_its_neighbours_have_outliers(instruction_set):
    alone = [logits(instruction_set, row[None])[0] for row in HIDDEN]
    np.testing.assert_array_equal(logits(instruction_set, HIDDEN), alone)


@every_instruction_set
def test_a_soft_cap_holds_over_the_whole_range_and_hides_no_nan(instruction_set):
    raw = np.float32([*np.linspace(-200, 200, 1001), -1e30, -1e-6, 1e-3, 1e30, np.nan])
    capped = logits(instruction_set, np.ones((2, 1), np.float32), Tensor.of(raw[:, None]), 30.0)
    np.testing.assert_allclose(capped, [30 * np.tanh(np.float64(raw) / 30)] * 2, atol=6e-6, rtol=0)
