import gguf
import numpy as np
import pytest

from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.gguf_file import read_gguf
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.models.blocks.gguf import LLAMA_LAYER, decoder_config, decoder_tensors
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import (
    BACKENDS,
    CONFIGS,
    GGUF_FILES,
    edited,
    logits,
    tiny_gguf,
    tiny_model,
)


def changed(file, parent, metadata=None, tensors=()):
    return rewrite_gguf(tiny_gguf(file), parent / "m.gguf", metadata, tensors)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("file", GGUF_FILES)
def test_converted_file_matches_transformers_on_its_source(file, backend):
    (ours,) = logits(tiny_gguf(file), backend, [PROMPT])
    source = tiny_model(GGUF_FILES[file][0])
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)


def test_fused_projections_of_the_delta_rule_match(tmp_path):
    """The converter that made the files cannot fuse these, so their rows are joined here."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tiny_gguf("qwen3.5")).tensors}
    layout = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    fused, kept = [], dict(zip(stored, stored, strict=True))
    for block in (0, 2):
        for whole, stems in layout.items():
            parts = [stored[kept.pop(f"blk.{block}.{stem}.weight")] for stem in stems]
            rows = np.concatenate([part.data for part in parts])
            fused.append((f"blk.{block}.{whole}.weight", rows, parts[0].tensor_type))
    path = rewrite_gguf(tiny_gguf("qwen3.5"), tmp_path / "m.gguf", None, fused, rename=kept.get)

    (ours,) = logits(path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("qwen3.5")), atol=1e-4)


def test_mixtral_with_a_tensor_for_each_expert_matches(tmp_path):
    """llama.cpp no longer writes or reads these, so the stacks are cut up here."""
    single = [
        (stack.name.replace("_exps", f".{expert}"), matrix, stack.tensor_type)
        for stack in gguf.GGUFReader(tiny_gguf("mixtral")).tensors
        if "_exps" in stack.name
        for expert, matrix in enumerate(stack.data)
    ]
    path = rewrite_gguf(
        tiny_gguf("mixtral"),
        tmp_path / "m.gguf",
        None,
        single,
        lambda name: "_exps" not in name and name,
    )
    (ours,) = logits(path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("mixtral")), atol=1e-4)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_a_factor_without_a_kind_of_scaling_is_linear(key, tmp_path):
    metadata = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None} | {key: 4.0}
    path = changed("llama-yarn", tmp_path, metadata)
    (ours,) = logits(path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("llama-linear")), atol=1e-4)


YARN = CONFIGS["qwen3-yarn"]["rope_scaling"]


@pytest.mark.parametrize(
    ("name", "metadata", "settings"),
    [
        (
            "qwen3-yarn",
            {"qwen3.rope.scaling.yarn_attn_factor": 1.5},
            {"rope_scaling": YARN | {"attention_factor": 1.5}},
        ),
        (
            "qwen3-yarn",
            {"qwen3.rope.scaling.yarn_attn_factor": 1.0},
            {"rope_scaling": YARN | {"attn_factor": 1.0}},
        ),
        ("mixtral", {"llama.rope.freq_base": None}, {"rope_theta": 10_000.0}),
        ("granite", {"granite.attention.scale": None}, {"attention_multiplier": 0.25}),
        (
            "granite",
            {"granite.residual_scale": 0.0, "granite.embedding_scale": 0.0},
            {"residual_multiplier": 1.0, "embedding_multiplier": 1.0},
        ),
    ],
)
def test_key_means_what_it_does_to_the_converter_and_llama_cpp(name, metadata, settings, tmp_path):
    (ours,) = logits(changed(name, tmp_path, metadata), "cpu", [PROMPT])
    source = edited(tiny_model(name), tmp_path, settings)
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("granite", "granite.rope.scaling.finetuned", False),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", 3),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", [False, True]),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 77.0),
        ("gpt-oss", "gpt-oss.rope.dimension_count_swa", 8),
        ("gpt-oss", "gpt-oss.attention.key_length_swa", 8),
        ("qwen3-moe", "qwen3moe.expert_group_count", 2),
        ("qwen3.5", "qwen35.ssm.v_head_reordered", False),
        ("qwen3.5-moe", "qwen35moe.norm_top_k_prob", False),
        ("qwen3-yarn", "qwen3.rope.scaling.attn_factor", 0.5),
        ("qwen3-yarn", "qwen3.rope.scaling.yarn_ext_factor", 0.5),
        ("llama-llama3", "llama.rope.scaling.factor", 2.0),
    ],
)
def test_key_that_would_change_the_logits_is_refused(file, key, value, tmp_path):
    with pytest.raises(LoadError, match=key):
        build_model(open_checkpoint(changed(file, tmp_path, {key: value})))


@pytest.mark.parametrize(
    ("file", "arrays"),
    [
        ("qwen3", {"attention.head_count": [4, 4], "feed_forward_length": [96, 96]}),
        ("qwen3-moe", {"expert_used_count": [2, 2], "expert_feed_forward_length": [32, 32]}),
        ("mixtral-fused", {"attention.head_count_kv": [2, 2]}),
        ("gpt-oss", {"attention.sliding_window_pattern": [True, False]}),
        ("qwen3.5", {"attention.recurrent_layers": [1, 0, 1]}),
    ],
)
def test_a_key_can_be_an_array_with_an_entry_for_each_layer(file, arrays, tmp_path):
    architecture = read_gguf(tiny_gguf(file)).metadata.text("general.architecture")
    path = changed(file, tmp_path, {f"{architecture}.{key}": each for key, each in arrays.items()})
    np.testing.assert_array_equal(
        *(logits(each, "cpu", [PROMPT]) for each in (path, tiny_gguf(file)))
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [([2], "has 1 entries for 2 layers"), ([2] * 3, "has 3 entries"), (["2"] * 2, "must be an")],
)
def test_an_array_that_is_not_a_number_for_each_layer_is_refused(value, message, tmp_path):
    path = changed("qwen3", tmp_path, {"qwen3.attention.head_count_kv": value})
    with pytest.raises(LoadError, match=f"qwen3.attention.head_count_kv {message}"):
        build_model(open_checkpoint(path))


PER_LAYER = {"attention.head_count_kv": [2, 1], "feed_forward_length": [96, 32]}


@pytest.mark.parametrize("key", PER_LAYER)
def test_a_per_layer_array_that_the_family_cannot_take_is_refused_by_its_key(key, tmp_path):
    with pytest.raises(LoadError, match=rf"m.gguf: qwen3.{key} must be an integer .*, not \["):
        build_model(open_checkpoint(changed("qwen3", tmp_path, {f"qwen3.{key}": PER_LAYER[key]})))


def test_a_family_gets_per_layer_arrays_and_the_keys_that_it_maps_as_stored(tmp_path):
    metadata = {**PER_LAYER, "attention.key_length_swa": 8}
    file = read_gguf(changed("qwen3", tmp_path, {f"qwen3.{k}": v for k, v in metadata.items()}))
    config = decoder_config(file, "other", {"attention.key_length_swa": "sliding_head_dim"})
    assert config.list_of(int, "num_key_value_heads") == [2, 1]
    assert config.list_of(int, "intermediate_size") == [96, 32]
    assert config.count("sliding_head_dim") == 8


def test_a_family_can_have_a_norm_after_attention_and_another_before_its_mlp(tmp_path):
    extra = "blk.0.post_attention_norm.weight"
    path = changed("qwen3", tmp_path, tensors=[(extra, np.ones(64, np.float32), None)])
    with pytest.raises(LoadError, match=f"{extra} has no place"):
        build_model(open_checkpoint(path))

    file, names = read_gguf(path), {"post_attention_norm": "after", "ffn_norm": "before"}
    tensors = decoder_tensors(file, decoder_config(file, "other"), LLAMA_LAYER | names)
    assert tensors["model.layers.0.after.weight"].name == extra
    assert tensors["model.layers.0.before.weight"].name == "blk.0.ffn_norm.weight"


def test_a_fused_tensor_beside_one_of_its_parts_is_refused(tmp_path):
    part = "blk.0.attn_k.weight", np.ones((32, 64), np.float32), None
    with pytest.raises(LoadError, match=r"blk\.0\.attn_qkv\.weight has no place"):
        build_model(open_checkpoint(changed("mixtral-fused", tmp_path, tensors=[part])))
