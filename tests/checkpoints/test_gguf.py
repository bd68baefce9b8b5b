import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.gguf_file import read_gguf
from shunter.errors import LoadError
from shunter.models import build_model, load_model
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.models import tiny_gguf

Type = gguf.GGMLQuantizationType
SOURCE = tiny_gguf("qwen3.5-moe")


def load(path):
    checkpoint = open_checkpoint(path)
    checkpoint.vocabulary()
    return build_model(checkpoint)


def assert_same_weights(ours, expected):
    for one, other in zip(ours.plan.tensors, expected.plan.tensors, strict=True):
        np.testing.assert_array_equal(one.read(), other.read())


@pytest.fixture
def shards(tmp_path):
    rewrite_gguf(SOURCE, tmp_path / "m.gguf", split_max_tensors=30, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_shard_or_their_folder_opens_the_whole_model(shards):
    assert len(shards) > 2
    for path in (shards[0], shards[-1], shards[0].parent):
        assert_same_weights(load(path), load(SOURCE))


def test_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(LoadError, match=f"{shards[1].name} is missing"):
        open_checkpoint(shards[0])


def test_renamed_shard_is_refused(shards):
    with pytest.raises(LoadError, match=f"one of {len(shards)} shards"):
        open_checkpoint(shards[0].rename(shards[0].with_name("whole.gguf")))


def test_block_for_multi_token_prediction_is_skipped(tmp_path):
    metadata = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    extra = [("blk.3.nextn.enorm.weight", np.ones(64, np.float32), None)]
    path = rewrite_gguf(SOURCE, tmp_path / "m.gguf", metadata, extra)
    model, report = load_model(open_checkpoint(path))
    assert len(report.skipped) == 1
    assert_same_weights(model, load(SOURCE))


@pytest.mark.parametrize(("name", "size"), [("rope_freqs.weight", 2), ("output_norm.weight", 64)])
def test_digest_of_a_large_file_sees_tensors_that_are_read_indirectly(name, size, tmp_path):
    padding = "blk.99.padding.weight", np.zeros(5 << 20, np.float32), None

    def digest(place, value):
        tensors = [padding, (name, np.full(size, value, np.float32), None)]
        return open_checkpoint(rewrite_gguf(SOURCE, tmp_path / place, None, tensors)).digest()

    assert digest("a.gguf", 1) == digest("b.gguf", 1) != digest("c.gguf", 2)


def test_sampling_defaults_come_from_the_metadata(tmp_path):
    metadata = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    model = load(rewrite_gguf(SOURCE, tmp_path / "m.gguf", metadata))
    assert model.task.sampling == {"temperature": 0.7, "top_k": 20}


def test_suppressed_tokens_come_from_the_metadata(tmp_path):
    path = rewrite_gguf(SOURCE, tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [5]})
    assert open_checkpoint(path).generation.values == {"suppress_tokens": [5]}


def test_gemma_s_turn_tokens_are_special_even_if_stored_as_text(tmp_path):
    tokens = read_gguf(SOURCE).metadata.list_of(str, "tokenizer.ggml.tokens")
    merges = read_gguf(SOURCE).metadata.list_of(str, "tokenizer.ggml.merges")
    metadata = {
        "tokenizer.ggml.tokens": [*tokens[:-2], "<start_of_turn>", "<end_of_turn>"],
        "tokenizer.ggml.merges": merges[:-2],
    }
    vocabulary = open_checkpoint(rewrite_gguf(SOURCE, tmp_path / "m.gguf", metadata)).vocabulary()
    assert vocabulary.tokenizer.encode("<start_of_turn><end_of_turn>").ids == [318, 319]
    assert 319 in vocabulary.stop_tokens


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "bloom"}, [], 'general.architecture is "bloom"'),
        ({"general.architecture": "clip"}, [], "--mmproj"),
        ({"general.type": "adapter"}, [], "is an adapter.* --lora-modules"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, [], "remove_extra_whitespaces is true"),
        ({"tokenizer.ggml.pre": "unheard-of"}, [], "tokenizer.ggml.pre is .unheard-of"),
        ({"tokenizer.ggml.pre": None}, [], "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.model": "rwkv"}, [], 'tokenizer.ggml.model is "rwkv"'),
        ({"tokenizer.ggml.merges": ["no such"]}, [], "invalid tokenizer"),
        ({"tokenizer.ggml.eos_token_id": 320}, [], "eos_token_id must be"),
        ({"qwen35moe.embedding_length": None}, [], "qwen35moe.embedding_length is missing"),
        ({"qwen35moe.rope.scaling.type": "longrope"}, [], 'rope.scaling.type is "longrope"'),
        ({"qwen35moe.attention.causal": False}, [], "attention.causal is false"),
        ({}, [("blk.0.odd.weight", np.ones(4, np.float32), None)], "blk.0.odd.weight has no place"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(metadata, tensors, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load(rewrite_gguf(SOURCE, tmp_path / "m.gguf", metadata, tensors))


def header(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (header(0, 0, version=1), "GGUF version 1"),
        (header(2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (header(0, 2**60), "claims .* metadata entries"),
        (header(0, 1) + struct.pack("<Q", 2**63), "truncated or corrupt"),
        (header(0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**40), "claims .* array items"),
        (header(0, 1) + KEY + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (header(1, 0) + KEY + struct.pack("<I", 2**31), "claims 2147483648 dimensions"),
        (header(1, 0) + KEY + struct.pack("<IQIQ", 1, 2**62, 0, 0), "ends before tensor k"),
        (header(1, 0) + KEY + struct.pack("<IQIQ", 1, 33, 8, 0), r"cannot have shape \[33\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_header_is_refused(content, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(LoadError, match=message):
        open_checkpoint(tmp_path / "m.gguf")


@given(size=st.integers(4, SOURCE.stat().st_size - 32))
def test_file_cut_anywhere_is_called_truncated(tmp_path_factory, size):
    path = tmp_path_factory.getbasetemp() / "cut.gguf"
    path.write_bytes(SOURCE.read_bytes()[:size])
    with pytest.raises(LoadError, match="truncated"):
        open_checkpoint(path)


@settings(max_examples=300)
@given(position=st.integers(0, 12_000), value=st.binary(min_size=1, max_size=2))
def test_damaged_header_loads_or_is_refused(tmp_path_factory, position, value):
    data = bytearray(SOURCE.read_bytes())
    data[position : position + len(value)] = value
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data)
    try:
        model = load(path)
    except LoadError as error:
        assert "\n" not in str(error)
    else:
        assert all(tensor.read().nbytes == tensor.nbytes for tensor in model.plan.tensors)
