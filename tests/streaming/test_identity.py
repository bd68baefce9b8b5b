"""Streamed experts give the same bits as resident ones."""

import pytest

from shunter.settings import Quantization
from tests.streaming.runs import answers, counter, request, resident, streamed
from tests.support.models import DATA, tiny_gguf, tiny_model

pytestmark = pytest.mark.usefixtures("few_transit_slots")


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


def test_when_a_matrix_is_read_in_several_pieces(granite, monkeypatch):
    monkeypatch.setattr("shunter.backends.cpu.weights.CHUNK_BYTES", 10_000)
    monkeypatch.setattr("shunter.backends.cpu.streaming.reader.WHOLE_BYTES", 0)
    assert_identical(granite, 1)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe-mixed", "gpt-oss", "qwen3.5-moe"])
def test_for_each_layout_of_safetensors(name):
    assert_identical(tiny_model(name), 0)


@pytest.mark.parametrize("file", ["granite-moe", "gpt-oss", "qwen3-moe", "qwen3.5-moe-fused"])
def test_for_each_layout_of_gguf(file):
    assert_identical(tiny_gguf(file), 0)


@pytest.mark.parametrize("name", ["tiny-tr-hash", "tiny-tr-moe"])
def test_for_checkpoints_that_the_token_routed_authors_code_wrote(name):
    assert_identical(DATA / "token-routed" / name, 0)


def test_when_layers_differ_in_format(mixed_formats):
    assert_identical(mixed_formats, 2)
