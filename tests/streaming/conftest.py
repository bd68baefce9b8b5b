"""Small models with enough experts for a cache to matter."""

import math
import shutil

import pytest

from shunter.checkpoints import open_checkpoint
from shunter.plan import Tensor
from tests.streaming.runs import TOKEN_ROUTED
from tests.support.models import CONFIGS, write_model
from tests.support.writing import write_safetensors


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """Four layers of 16 experts, each of 96 kB, of which a token uses three."""
    shape = {
        "num_hidden_layers": 4,
        "num_local_experts": 16,
        "num_experts_per_tok": 3,
        "intermediate_size": 256,
    }
    return write_model({**CONFIGS["granite-moe"], **shape}, tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def token_routed(tmp_path_factory):
    """The same shape, with two routes."""
    return write_model(TOKEN_ROUTED, tmp_path_factory.mktemp("token-routed"))


@pytest.fixture(autouse=True)
def no_warming(monkeypatch):
    """A test that was held up for a second would otherwise find experts cached."""
    monkeypatch.setattr("shunter.backends.cpu.streaming.upkeep.IDLE_SECONDS", math.inf)


@pytest.fixture
def few_buffers(monkeypatch):
    """Experts this small would otherwise all fit in the room for those on their way from disk."""
    monkeypatch.setattr("shunter.backends.cpu.streaming.slots._LEAST_BUFFER_BYTES", 0)
    monkeypatch.setattr("shunter.backends.cpu.streaming.slots._BUFFERS_PER_ROUTE", 0)


@pytest.fixture(scope="session")
def mixed_formats(granite, tmp_path_factory):
    """Granite with larger experts in one layer, as in most quantised files."""
    folder = shutil.copytree(granite, tmp_path_factory.mktemp("mixed"), dirs_exist_ok=True)
    tensors = dict(open_checkpoint(str(granite)).tensors)
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    tensors[name] = Tensor.of(tensors[name].floats(), name)
    write_safetensors(folder / "model.safetensors", list(tensors.values()))
    return folder
