"""The comparison with the CPU back end at load. Plain PyTorch, with faults, stands in for a GPU."""

from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from shunter import runtime
from shunter.backends import selection
from shunter.backends.agreement import CheckedBackend
from shunter.backends.cpu import CpuBackend
from shunter.backends.step import Readout, Segment
from shunter.backends.torch import program, reference
from shunter.backends.torch.plain import PlainBackend
from shunter.errors import LoadError
from shunter.plan import DType, Embed, Linear, Plan, Tensor
from shunter.settings import BackendChoice, Precision, Settings
from tests.support.models import tiny_gguf, tiny_model
from tests.torch_backend.plans import LIMITS, PLANS, token_routed, tower
from tests.torch_backend.steps import exercise


def checked(dtype=Precision.AUTO):
    settings = Settings("", dtype=dtype)
    return CheckedBackend(PlainBackend(settings), settings)


@pytest.mark.parametrize("build", PLANS)
def test_a_sound_back_end_passes_and_answers_as_it_would_have(build):
    rows, _ = exercise(checked(Precision.FLOAT32), build)
    unchecked, _ = exercise(PlainBackend(Settings("", dtype=Precision.FLOAT32)), build)
    np.testing.assert_array_equal(rows, unchecked)


@pytest.mark.parametrize(
    "changes", [{"rows": 1}, {"rows": 5}, {"context": 3}, {"blocks": 1}], ids=str
)
def test_the_trial_keeps_within_the_limits(monkeypatch, changes):
    limits, run, ends = replace(LIMITS, **changes), program.TorchProgram.run, []

    def noting(self, segments):
        assert segments[0].count <= limits.rows
        ends.append(segments[0].start + segments[0].count)
        return run(self, segments)

    monkeypatch.setattr(program.TorchProgram, "run", noting)
    checked().load(token_routed(), limits)
    assert max(ends) == min(24, limits.context, 16 * limits.blocks)


def no_rope(patch):
    patch.setattr(reference, "rotate", lambda x, angles, size: x)


def spoiled(patch, spoil):
    forward = reference.ReferenceForward.__call__

    def call(self, batch):
        hidden = forward(self, batch)
        return hidden._replace(states=spoil(hidden.states))

    patch.setattr(reference.ReferenceForward, "__call__", call)


def wrong_when_decoding(patch):
    spoiled(patch, lambda states: states.roll(1, 1) if len(states) == 1 else states)


def zeros(patch):
    spoiled(patch, torch.zeros_like)


def not_finite(patch):
    spoiled(patch, lambda states: states / 0)


def wrong_sampler(patch):
    sample_tokens = program.sample_tokens
    patch.setattr(program, "sample_tokens", lambda logits, samples: sample_tokens(-logits, samples))


@pytest.mark.parametrize("fault", [no_rope, wrong_when_decoding, zeros, not_finite, wrong_sampler])
def test_a_faulty_back_end_is_refused(monkeypatch, fault):
    fault(monkeypatch)
    with pytest.raises(LoadError, match="a trial"):
        checked().load(token_routed(), LIMITS)


def test_float32_is_held_closer_than_sixteen_bits(monkeypatch):
    spoiled(monkeypatch, lambda states: states * 1.01)
    checked().load(token_routed(), LIMITS)
    with pytest.raises(LoadError, match=r"by 1\.0%, and at most 0\.1% is allowed"):
        checked(Precision.FLOAT32).load(token_routed(), LIMITS)


def test_a_faulty_stage_of_a_tower_is_refused(monkeypatch):
    zeros(monkeypatch)
    with pytest.raises(LoadError, match="differs from the CPU"):
        checked().load_function(tower(), 40)


@pytest.fixture
def start(monkeypatch):
    """The back end that serves a model on a machine with the stand-in for a GPU."""
    pytest.importorskip("triton", reason="Triton is for Linux only")
    monkeypatch.setattr(selection, "count_gpus", lambda: 1)
    monkeypatch.setattr(selection, "_on_gpu", lambda settings, *_: PlainBackend(settings))

    def run(model, **settings):
        started = runtime.start(Settings(str(model), **settings))
        with closing(started.engine):
            return type(started.backend)

    return run


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "qwen3.5-moe"])
def test_a_gpu_that_agrees_is_used(start, name):
    assert start(tiny_model(name)) is start(tiny_gguf(name)) is PlainBackend


def test_a_gpu_that_disagrees_leaves_the_model_to_the_cpu(start, monkeypatch, caplog):
    wrong_when_decoding(monkeypatch)
    assert start(tiny_model("llama")) is CpuBackend
    assert "not the NVIDIA GPU" in caplog.text
    assert "differs from the CPU back end's result" in caplog.text


def test_a_gpu_that_disagrees_is_an_error_if_torch_was_asked_for(start, monkeypatch):
    wrong_when_decoding(monkeypatch)
    with pytest.raises(LoadError, match="use --backend cpu or --dtype float32"):
        start(tiny_model("llama"), backend=BackendChoice.TORCH)


def test_the_reference_holds_a_small_part_of_the_model_at_a_time():
    identity = np.eye(1024, dtype=np.float32)
    x, process, seen = Embed(Tensor.of(identity)), psutil.Process(), []

    def read():
        seen.append(process.memory_info().rss)
        return identity

    for _ in range(128):  # 512 MB of weights.
        x = Linear(x, Tensor("weight", DType.F32, identity.shape, (), read))
    reference = CpuBackend(Settings("")).load_for_one_step(Plan(x), 1)
    segment = Segment(array("i", [5]), 0, 1, 1, array("i"), readout=Readout.HIDDEN)
    np.testing.assert_array_equal(reference.run([segment]).outcomes[0].rows, identity[5:6])
    assert len(seen) == 128
    assert max(seen) - seen[0] < 64 << 20
