import logging
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from shunter import resolution, runtime
from shunter.backends import selection
from shunter.backends.limits import Limits
from shunter.checkpoints import dummy_checkpoint
from shunter.engine import Request
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Quantization, Settings, Streaming
from tests.support.models import DATA, tiny_model
from tests.vision.tiny import tiny_vision_model

LIMITS = Limits(rows=512, sequences=32, context=2048)


@pytest.fixture(scope="module")
def plan():
    return build_model(dummy_checkpoint("tr-hash-moe-500m")).plan


@pytest.fixture
def choose(plan, caplog, monkeypatch):
    """The kind of back end chosen on a machine with no GPU, and what was logged."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(selection, "count_gpus", lambda: 0)
    monkeypatch.setattr(resolution, "count_gpus", lambda: selection.count_gpus())

    def run(**fields):
        settings, model = Settings("", **fields), mock.Mock(plan=plan, context_length=16)
        backend = selection.choose_backend(settings, plan, LIMITS)
        resolution.for_program(settings, model, backend, mock.Mock(blocks=1))
        return type(backend).__name__, caplog.text

    return run


@pytest.fixture
def gpu(choose, monkeypatch):
    """Pretends that there is one, and returns a way to change what PyTorch says of it."""
    if not find_spec("triton"):
        pytest.skip("Triton is for Linux only")
    import triton

    def describe(**answers):
        for question, answer in answers.items():
            monkeypatch.setattr(torch.cuda, question, lambda answer=answer: answer)

    monkeypatch.setattr(selection, "count_gpus", lambda: 1)
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    describe(is_available=True, get_device_name="NVIDIA X", get_device_capability=(9, 0))
    describe(mem_get_info=(8 << 30, 8 << 30))
    return describe


def test_without_a_gpu_the_native_back_end_is_chosen(choose):
    kind, log = choose()
    assert kind == "CpuBackend"
    assert "because no NVIDIA GPU is visible" in log


def test_a_visible_gpu_is_chosen_with_a_warning(choose, gpu):
    kind, log = choose(threads=2)
    assert kind == "CudaBackend"
    assert "torch (NVIDIA X, bfloat16), because an NVIDIA GPU is visible" in log
    assert "never been tested on a real GPU. --backend cpu avoids it" in log
    assert "--threads has no effect" in log


@pytest.mark.parametrize(
    "settings", [{"backend": BackendChoice.CPU}, {"streaming": Streaming(forced=True)}]
)
def test_a_gpu_is_left_alone_on_request(choose, gpu, settings):
    assert choose(**settings)[0] == "CpuBackend"


def test_a_gpu_without_the_extra_gets_the_install_command(choose, gpu, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    kind, log = choose()
    assert kind == "CpuBackend"
    assert "pip install 'shunter[cuda]'" in log


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ({"mem_get_info": (1 << 30, 8 << 30)}, "GB of GPU memory in bfloat16, and 0.9 GB"),
        ({"get_device_capability": (7, 5)}, "older than Ampere"),
        ({"is_available": False}, "cannot reach it"),
    ],
)
def test_a_gpu_that_cannot_serve_the_model_falls_back(choose, gpu, answers, reason):
    gpu(**answers)
    kind, log = choose()
    assert kind == "CpuBackend"
    assert reason in log


def test_libraries_that_do_not_start_fall_back(choose, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", mock.Mock(side_effect=OSError("gone")))
    kind, log = choose()
    assert kind == "CpuBackend"
    assert "did not start (OSError: gone)" in log


@pytest.fixture
def failing(gpu, monkeypatch):
    """Makes the GPU fail as weights are copied to it."""
    target = "shunter.backends.torch.cuda.FusedPlan"
    return lambda error: monkeypatch.setattr(target, mock.Mock(side_effect=error))


def first_tokens(model, **settings):
    started = runtime.start(Settings(str(model), **settings))
    with closing(started.engine) as engine:
        (update,) = engine.complete([Request([5, 6], 3, Sampling(logprobs=1))])
    return started.fingerprint, update.tokens, update.logprobs


@pytest.mark.parametrize(
    ("model", "error", "reason"),
    [
        (tiny_model, RuntimeError("CUDA error: X\nAdvice."), "(RuntimeError: CUDA error: X)"),
        (tiny_model, torch.OutOfMemoryError(), "(the GPU ran out of memory"),
        (tiny_vision_model, torch.OutOfMemoryError(), "(the GPU ran out of memory"),
    ],
)
def test_a_failed_load_on_the_gpu_leaves_the_model_to_the_cpu(
    failing, caplog, model, error, reason
):
    folder = model("llama" if model is tiny_model else "idefics3")
    failing(error)
    assert first_tokens(folder) == first_tokens(folder, backend=BackendChoice.CPU)
    assert f"not the NVIDIA GPU, because loading the model there failed {reason}" in caplog.text


def test_a_failed_load_is_an_error_if_torch_was_asked_for(failing):
    failing(torch.OutOfMemoryError())
    with pytest.raises(LoadError, match="ran out of memory"):
        first_tokens(tiny_model("llama"), backend=BackendChoice.TORCH)


def test_asking_for_torch_without_it_is_an_error(choose, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r"shunter\[cuda\]"):
        choose(backend=BackendChoice.TORCH)


def test_settings_that_torch_does_not_use_say_so(choose):
    settings = {"quantization": Quantization.INT8, "streaming": Streaming(io_threads=1)}
    kind, log = choose(backend=BackendChoice.TORCH, **settings)
    assert kind == "PlainBackend"
    assert "--quantization has no effect" in log
    assert "--io-threads has no effect" in log


def test_serving_text_without_a_gpu_imports_no_heavy_library(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """
import sys
from shunter import runtime, settings
from shunter.engine import Request
engine = runtime.start(settings.Settings(sys.argv[1])).engine
assert len(engine.complete([Request([5, 6], 3)])[0].tokens) == 3
assert not {"torch", "triton", "h5py", "PIL"} & set(sys.modules)
"""
    model = DATA / "token-routed" / "tiny-tr-hash"
    subprocess.run([sys.executable, "-c", script, model], check=True)
