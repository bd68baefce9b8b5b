"""What goes into a GPU's memory: the default KV pool, and weights in float16."""

import numpy as np
import pytest
import torch

from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE
from shunter.backends.torch.memory import pool_blocks
from shunter.backends.torch.weights import Weights
from shunter.checkpoints import dummy_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import Embed, Plan, Tensor
from tests.support.models import CONFIGS

GB = 1 << 30
TOKEN_BYTES = 28 * 2 * 8 * 128 * 2
QWEN3_SMALLEST = {
    **CONFIGS["qwen3"],
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
"""1.1 GB of weights. A batch of 32 whole windows would take 140 GB."""


@pytest.fixture(scope="module")
def tokens():
    plan = build_model(dummy_checkpoint(QWEN3_SMALLEST)).plan

    def in_pool(sequences, context, free):
        limits = Limits(512, sequences, context)
        return pool_blocks(plan, limits, torch.bfloat16, free) * BLOCK_SIZE

    return in_pool


def test_a_small_model_leaves_most_of_a_large_card_alone(tokens):
    assert 4 * GB < tokens(32, 40_960, 70 * GB) * TOKEN_BYTES < 5 * GB


def test_the_pool_holds_no_more_than_a_batch_of_windows(tokens):
    assert tokens(4, 2048, 70 * GB) == 4 * 2048


def test_the_pool_holds_one_whole_window_if_the_card_can(tokens):
    assert tokens(32, 131_072, 70 * GB) == 131_072
    assert 0 < tokens(32, 131_072, 3 * GB) * TOKEN_BYTES < 3 * GB


def test_windowed_layers_leave_room_for_a_longer_context():
    windows = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 4}
    plan = build_model(dummy_checkpoint(QWEN3_SMALLEST | windows)).plan
    assert pool_blocks(plan, Limits(512, 32, 65_536), torch.bfloat16, 4 * GB) * BLOCK_SIZE >= 65_536


def test_a_weight_beyond_float16_is_refused():
    table = Tensor.of(np.float32([[1, 2**17]]), "table")
    with pytest.raises(LoadError, match="table does not fit in float16: use --dtype float32"):
        Weights(Plan(Embed(table)), torch.float16, torch.device("cpu")).matrix(table)
