"""Streamed experts give the same bits as resident ones."""

from functools import partial

import numpy as np
import pytest

from shunter.checkpoints import open_checkpoint
from shunter.engine.request import Request
from shunter.plan import DType, Tensor
from shunter.sampling import Sampling
from shunter.settings import Quantization, Speculation
from tests.streaming.runs import TOKEN_ROUTED, answers, counter, request, resident, streamed
from tests.support.models import DATA, edited, tiny_gguf, tiny_model, write_model
from tests.support.writing import write_safetensors

pytestmark = pytest.mark.usefixtures("few_buffers")


def requests():
    return [request(length, seed=seed) for seed, length in enumerate((1, 5, 40, 100))]


def assert_identical(model, cache_mb, reading=None, **settings):
    with resident(model, **settings) as engine:
        expected = answers(engine, requests())
    settings |= {"prefix_caching": False, "chunk_size": 32, **(reading or {})}
    with streamed(model, cache_mb, **settings) as engine:
        assert [answers(engine, [each])[0] for each in requests()] == expected
        assert answers(engine, requests()) == expected
        assert counter(engine, "read_bytes") > 0


@pytest.mark.parametrize("cache_mb", range(8))  # The experts take 6 MB.
@pytest.mark.parametrize("family", ["granite", "token_routed"])
def test_at_every_cache_size_alone_and_in_a_batch(family, cache_mb, request):
    assert_identical(request.getfixturevalue(family), cache_mb)


@pytest.mark.parametrize("reading", [{"io_threads": 1}, {"io_threads": 8}, {"direct": False}])
def test_however_the_file_is_read(granite, reading):
    assert_identical(granite, 1, reading)


@pytest.mark.parametrize("quantization", [Quantization.INT8, Quantization.INT4])
def test_when_experts_are_quantised_as_they_arrive(token_routed, quantization):
    assert_identical(token_routed, 1, quantization=quantization)


@pytest.mark.parametrize("quantization", [Quantization.NONE, Quantization.INT8])
def test_when_an_expert_has_several_tiles_of_rows(quantization):
    model = tiny_model("mixtral")
    with resident(model, quantization=quantization) as engine:
        expected = answers(engine, [request(240, tokens=2)])
    for cache_mb in 0, 100:
        with streamed(model, cache_mb, quantization=quantization) as engine:
            assert answers(engine, [request(240, tokens=2)]) == expected


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16])
@pytest.mark.parametrize("width", [41, 17 * 32])
def test_for_transposed_floats_whether_or_not_their_sides_are_whole_panels(dtype, width, tmp_path):
    model = write_model(TOKEN_ROUTED | {"intermediate_size": 16 * width}, tmp_path)
    tensors = [
        Tensor(name, dtype, t.shape, (), partial(np.asarray, t.floats(), dtype.storage))
        if t.dtype.floating
        else Tensor.of(t.read(), name)
        for name, t in open_checkpoint(str(model)).tensors.items()
    ]
    write_safetensors(model / "model.safetensors", tensors)
    assert_identical(model, 0)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe-mixed", "gpt-oss", "qwen3.5-moe"])
def test_for_each_layout_of_safetensors(name):
    assert_identical(tiny_model(name), 0)


@pytest.mark.parametrize("file", ["granite-moe", "gpt-oss", "qwen3-moe", "qwen3.5-moe-fused"])
def test_for_each_layout_of_gguf(file):
    assert_identical(tiny_gguf(file), 0)


@pytest.mark.parametrize("name", ["tiny-tr-hash", "tiny-tr-moe"])
def test_for_checkpoints_that_the_token_routed_authors_code_wrote(name):
    assert_identical(DATA / "token-routed" / name, 0)


def test_while_guessed_tokens_are_checked(token_routed):
    def repeating():
        return [Request([5, 6, 7] * 4, 40, Sampling(temperature=0, logprobs=3))]

    with resident(token_routed, speculative=Speculation.OFF) as engine:
        expected = answers(engine, repeating())
    with streamed(token_routed, 1, speculative=Speculation.NGRAM) as engine:
        assert answers(engine, repeating()) == expected
        assert engine.stats().drafted_tokens > 0


def test_when_layers_differ_in_format(mixed_formats):
    assert_identical(mixed_formats, 2)


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_when_the_experts_of_one_layer_differ_in_format(cache_mb, tmp_path):
    model = tiny_model("mixtral")
    wider = {
        name: Tensor.of(tensor.floats())
        for name, tensor in open_checkpoint(str(model)).tensors.items()
        if name.endswith(("experts.1.w1.weight", "experts.2.w2.weight"))
    }
    assert len(wider) > 1
    assert_identical(edited(model, tmp_path, tensors=wider), cache_mb)
