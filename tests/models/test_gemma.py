"""Gemma 3 and 4 in the layouts in which they are published."""

import json

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from shunter import LLM, SamplingParams
from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.errors import LoadError, RequestError
from shunter.models import build_model, load_model
from shunter.plan import Attention, Tensor
from shunter.settings import Streaming
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.models.test_ollama import TOWER, blob
from tests.support.gemmas import CONFIGS, FULL, PUBLISHED, SLIDING
from tests.support.models import VOCAB_SIZE, edited, logits, tiny_gguf, tiny_model

SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def assert_matches(ours, source, **settings):
    np.testing.assert_allclose(
        logits(ours, "cpu", [PROMPT], **settings)[0], transformers_logits(source), atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "model_type", "vision", "as_published"),
    [
        ("gemma3", "gemma3", SMALL_TOWER | {"num_attention_heads": 2}, True),
        ("gemma3", "gemma3", SMALL_TOWER | {"num_attention_heads": 2}, False),
        ("gemma4-e", "gemma4", SMALL_TOWER | {"position_embedding_size": 4}, True),
        ("gemma4-moe", "gemma4", SMALL_TOWER | {"position_embedding_size": 4}, True),
        ("gemma4-unified", "gemma4_unified", {"mm_embed_dim": 16, "patch_size": 2}, True),
    ],
)
def test_text_is_served_from_a_release_with_a_tower(
    name, model_type, vision, as_published, tmp_path
):
    """transformers also rewrites the config, with `rope_parameters` and `per_layer_config`."""
    text = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    config = AutoConfig.for_model(model_type, text_config=text.config, vision_config=vision)
    network = AutoModelForImageTextToText.from_config(config)
    network.model.language_model.load_state_dict(text.model.state_dict())
    network.save_pretrained(tmp_path, save_original_format=as_published)
    assert_matches(tmp_path, tiny_model(name))


def test_an_image_is_refused():
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with LLM(tiny_model("gemma4-e")) as llm, pytest.raises(RequestError, match="only text"):
        llm.chat([{"role": "user", "content": [part]}])


def test_only_layers_that_borrow_may_store_unused_projections(tmp_path):
    source, unused = tiny_model("gemma4-e"), Tensor.of(np.ones((16, 64), np.float32))
    names = [f"model.layers.4.self_attn.{part}.weight" for part in ("k_norm", "k_proj", "v_proj")]
    folder = edited(source, tmp_path, tensors=dict.fromkeys(names, unused))
    assert load_model(open_checkpoint(folder))[1].skipped == tuple(names)

    extra = {"model.layers.1.self_attn.v_proj.weight": unused}
    folder = edited(tiny_model("gemma4-moe"), tmp_path / "other", tensors=extra)
    with pytest.raises(LoadError, match=r"v_proj\.weight has no place"):
        build_model(open_checkpoint(folder))


def test_e4b_keeps_keys_and_values_for_its_first_24_layers_alone():
    plan = build_model(dummy_checkpoint(PUBLISHED["google/gemma-4-E4B-it"].config)).plan
    kept = [(op.window, op.k.width) for op in plan.mixers]
    assert kept == ([(512, 2 * 256)] * 5 + [(None, 2 * 512)]) * 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"rope_theta": None, "rope_local_base_freq": None}),
        ("gemma3", {"layer_types": [FULL, SLIDING] * 3}),
        ("gemma4-moe", {"layer_types": [SLIDING] * 2}),
        ("gemma4-e", {"num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}),
        ("gemma4-e", {"rope_parameters": None, "final_logit_softcapping": None}),
    ],
)
def test_settings_are_read_as_transformers_reads_them(name, settings, tmp_path):
    folder = edited(tiny_model(name), tmp_path)
    config = {key: value for key, value in (CONFIGS[name] | settings).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches(folder, folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma3", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4-e", "use_bidirectional_attention", "all"),
        ("gemma4-e", "num_kv_shared_layers", 5),
        ("gemma4-e", "vocab_size_per_layer_input", 100),
        ("gemma4-e", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4-e", "per_layer_config", {"1": {"head_dim": 32}}),
        ("gemma4-moe", "per_layer_config", {"1": {"sliding_window": 5}}),
    ],
)
def test_setting_that_would_change_the_logits_is_refused(name, key, value):
    with pytest.raises(LoadError, match=key):
        build_model(dummy_checkpoint(CONFIGS[name] | {key: value}))


def test_experts_streamed_from_gguf_keep_their_scales():
    streaming = Streaming(forced=True, cache_mb=0)
    assert_matches(tiny_gguf("gemma4-moe"), tiny_model("gemma4-moe"), streaming=streaming)


def test_gguf_with_separate_gates_and_ups_matches(tmp_path):
    source = tiny_gguf("gemma4-moe")
    halves = [
        (stack.name.replace("gate_up", part), half.copy(), stack.tensor_type)
        for stack in gguf.GGUFReader(source).tensors
        if "gate_up" in stack.name
        for part, half in zip(("gate", "up"), np.split(stack.data, 2, axis=1), strict=True)
    ]
    path = rewrite_gguf(source, tmp_path / "m.gguf", None, halves, lambda n: "_up_e" not in n and n)
    assert_matches(path, tiny_model("gemma4-moe"))


def test_gguf_with_fused_projections_of_two_head_sizes_matches(tmp_path):
    source = tiny_gguf("gemma4-e")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    fused = []
    for block in range(4):
        parts = [stored.pop(f"blk.{block}.attn_{part}.weight") for part in "qkv"]
        rows = np.concatenate([part.data for part in parts])
        fused.append((f"blk.{block}.attn_qkv.weight", rows, parts[0].tensor_type))
    path = rewrite_gguf(source, tmp_path / "m.gguf", None, fused, lambda n: n in stored and n)
    assert_matches(path, tiny_model("gemma4-e"))


def test_gguf_of_62_layers_has_the_attention_scale_of_gemma_3_27b(tmp_path):
    source = tiny_gguf("gemma3")
    more = [
        (tensor.name.replace("blk.0.", f"blk.{index}."), tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(source).tensors
        if tensor.name.startswith("blk.0.")
        for index in range(62)
    ]
    path = rewrite_gguf(source, tmp_path / "m.gguf", {"gemma3.block_count": 62}, more)
    plan = build_model(open_checkpoint(path)).plan
    assert {op.scale for op in plan.ops if isinstance(op, Attention)} == {(64 / 2) ** -0.5}


@pytest.mark.parametrize(
    ("name", "keys", "extra"),
    [
        ("gemma4-e", {"rope.scaling.type": None}, (*TOWER, "a.blk.0.norm_conv.weight")),
        ("gemma4-moe", {"rope.scaling.type": None}, TOWER),
        # Like Ollama's files, Google's QAT files name no model, and describe a tower.
        ("gemma3", {"mm.tokens_per_image": 256, "vision.block_count": 27}, ()),
    ],
)
def test_file_of_another_converter_matches(name, keys, extra, tmp_path):
    assert_matches(blob(name, tmp_path, keys, extra), tiny_model(name))


@pytest.mark.parametrize(
    "keys", [{"attention.layer_norm_rms_epsilon": None}, {"rope.local.freq_base": 1e4}]
)
def test_ollamas_gemma_3_is_named(keys, tmp_path):
    with pytest.raises(LoadError, match=r"layout of Ollama's .* Gemma 3.* llama.cpp's converter"):
        build_model(open_checkpoint(blob("gemma3", tmp_path, keys)))


@pytest.mark.parametrize("converted", [False, True], ids=["safetensors", "gguf"])
def test_suppressed_tokens_are_drawn_only_if_a_request_biases_them(converted, tmp_path):
    first, second = np.argsort(-transformers_logits(tiny_model("gemma4-moe"))[-1])[:2].tolist()
    suppressed = [first, VOCAB_SIZE]
    if converted:
        metadata = {"tokenizer.ggml.suppress_tokens": suppressed}
        model = rewrite_gguf(tiny_gguf("gemma4-moe"), tmp_path / "m.gguf", metadata)
    else:
        model = edited(tiny_model("gemma4-moe"), tmp_path)
        (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    with LLM(model, dtype="float32") as llm:
        for bias, expected in [({}, second), ({second: 0}, second), ({first: 0}, first)]:
            params = SamplingParams(temperature=0, max_tokens=1, logit_bias=bias)
            assert llm.generate([PROMPT], params)[0].outputs[0].token_ids == [expected]


def test_a_grammar_works_when_the_tokenizer_has_a_token_that_the_model_lacks(tmp_path):
    """The text-only releases of Gemma 3 share the image token of the others."""
    folder = edited(tiny_model("gemma3"), tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    params = SamplingParams(temperature=0, max_tokens=8, structured_outputs={"choice": ["a", "b"]})
    with LLM(folder) as llm:
        assert llm.chat([{"role": "user", "content": "<image_soft_token>"}], params).text in (
            "a",
            "b",
        )
