"""The families with latent attention, beyond the configs that every family's tests cover."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model, deepseek, ling
from shunter.plan import Attention, DType, Tensor
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.checkpoints.test_fp8 import quantise
from tests.models.reference import PROMPT
from tests.models.test_hybrids import assert_matches, changed
from tests.streaming.test_identity import assert_identical
from tests.support import latents
from tests.support.models import CONFIGS, edited, logits, tiny_gguf, tiny_model, write_model

YARN = CONFIGS["deepseek-v3"]["rope_scaling"]


def rewritten(name, folder, keys=None, tensors=(), rename=str):
    architecture = "bailingmoe3" if name == "ling-3" else "deepseek2"
    metadata = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    folder.mkdir(exist_ok=True)
    return rewrite_gguf(tiny_gguf(name), folder / "m.gguf", metadata, tensors, rename)


def stored_floats(name):
    tensors = gguf.GGUFReader(tiny_gguf(name)).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek-v2", {"topk_method": "greedy", "q_lora_rank": 24, "mlp_bias": True}),
        ("deepseek-v2", {"first_k_dense_replace": None, "n_shared_experts": None}),
        ("deepseek-v3", {"attention_bias": True, "rope_interleave": False}),
        ("deepseek-v3", {"rope_scaling": YARN | {"mscale": 0.5}, "norm_topk_prob": False}),
        ("deepseek-v3", {"rope_scaling": YARN | {"mscale_all_dim": 0}}),
        ("deepseek-v3", {"n_routed_experts": 16, "n_group": None, "topk_group": None}),
        ("glm-4.7-flash", {"mlp_layer_types": ["sparse", "dense"], "routed_scaling_factor": None}),
        ("ling-3", {"q_lora_rank": None, "first_k_dense_replace": 0, "kda_lower_bound": None}),
        ("ling-3", {"layer_types": ["full_attention", "linear_attention"], "rope_theta": None}),
        ("ling-3", {"expert_swiglu_limit_list": None, "num_shared_experts": 2}),
        ("ling-3", {"head_dim": 40, "partial_rotary_factor": 0.2}),
    ],
)
def test_each_setting_is_read_as_transformers_reads_it(name, settings, tmp_path):
    config = {"q_lora_rank": None} | changed(name, settings)
    folder = write_model(config, tmp_path)
    assert_matches(folder, folder)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("deepseek-v2", "rope_interleave"),
        ("deepseek-v3", "rope_interleave"),
        ("deepseek-v3", "norm_topk_prob"),
        ("ling-3", "rope_interleave"),
    ],
)
def test_a_null_is_read_as_transformers_reads_it(name, key, tmp_path):
    folder = edited(tiny_model(name), tmp_path, {key: None})
    assert_matches(folder, folder)


def test_a_position_keeps_one_latent_and_one_rotated_key():
    plan = build_model(dummy_checkpoint(CONFIGS["glm-4.7-flash"])).plan
    assert [(op.k.width, op.values_in_keys) for op in plan.ops if isinstance(op, Attention)] == [
        (64 + 8, 64)
    ] * 2


def test_the_names_and_the_config_that_transformers_uses_today_match(tmp_path):
    network = AutoModelForCausalLM.from_pretrained(tiny_model("glm-4.7-flash"))
    network.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, tiny_model("glm-4.7-flash"))


def test_the_config_that_transformers_saves_for_ling_matches(tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model("ling-3")).save_pretrained(tmp_path)
    assert_matches(tmp_path, tiny_model("ling-3"))


def test_fp8_tiles_that_straddle_heads_match(tmp_path):
    assert_matches(*quantise(tmp_path, "tiles", model="deepseek-v3"))


@pytest.mark.parametrize("source", [tiny_model, tiny_gguf])
@pytest.mark.parametrize("name", latents.CONFIGS)
def test_streamed_experts_give_the_same_bits(name, source):
    assert_identical(source(name), 0)


def test_layers_for_multi_token_prediction_are_skipped(tmp_path):
    """The tiny model has none, so both of its files get a tensor of one here."""
    source, ones = tiny_model("glm-4.7-flash"), np.ones(32, np.float32)
    extra = {"model.layers.2.enorm.weight": Tensor.of(ones)}
    assert_matches(edited(source, tmp_path, {"num_nextn_predict_layers": 1}, extra), source)
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    path = rewritten("glm-4.7-flash", tmp_path, keys, [("blk.2.nextn.enorm.weight", ones, None)])
    assert_matches(path, source)


def older_layout(folder, kind, with_halves=False):
    """llama.cpp no longer writes `attn_kv_b`, so the two halves are joined again here."""
    stored, joined = stored_floats("deepseek-v3"), []
    for block in range(2):
        k, v = (stored[f"blk.{block}.attn_{part}_b.weight"] for part in "kv")
        both = np.concatenate([k.swapaxes(1, 2), v], 1).reshape(-1, 64)
        joined.append((f"blk.{block}.attn_kv_b.weight", gguf.quantize(both, kind), kind))
        if with_halves:  # As ik_llama.cpp's converter writes them, with the heads' rows in one run.
            for part, half in ("k", k), ("v", v):
                rows = half.reshape(-1, half.shape[-1])
                joined.append((f"blk.{block}.attn_{part}_b.weight", rows, None))
    keys = {"head_count_kv": 2, "key_length": 40, "value_length": 16}
    keys |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"attention.{key}": value for key, value in keys.items()}

    def kept(name):
        return not name.endswith(("attn_k_b.weight", "attn_v_b.weight")) and name

    return rewritten("deepseek-v3", folder, keys, joined, kept)


@pytest.mark.parametrize("with_halves", [False, True])
def test_an_older_file_with_one_expansion_matches(with_halves, tmp_path):
    assert_matches(older_layout(tmp_path, Type.BF16, with_halves), tiny_model("deepseek-v3"))


def quantised_halves(folder, kind):
    stored = stored_floats("deepseek-v3")
    names = [f"blk.{block}.attn_{part}_b.weight" for block in range(2) for part in "kv"]
    tensors = [(name, gguf.quantize(stored[name], kind), kind) for name in names]
    return rewritten("deepseek-v3", folder, None, tensors)


@pytest.mark.parametrize("write", [older_layout, quantised_halves])
def test_quantised_expansions_stay_near_the_exact_ones(write, tmp_path):
    path = write(tmp_path, Type.Q8_0)
    assert build_model(open_checkpoint(path)).plan.quantised is DType.Q8_0
    (ours,), (exact,) = (logits(each, "cpu", [PROMPT]) for each in (path, tiny_gguf("deepseek-v3")))
    errors = np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert np.median(errors) < 0.02  # Rounding can tip a router, which later rows then see.


@pytest.mark.parametrize(("layers", "experts", "groups"), [(60, 160, (8, 3)), (61, 256, (8, 4))])
def test_an_older_file_of_v2_or_v3_gets_its_groups_back(layers, experts, groups, tmp_path):
    keys = {"block_count": layers, "expert_count": experts}
    keys |= {"expert_group_count": None, "expert_group_used_count": None}
    config, _ = deepseek.from_gguf(open_checkpoint(rewritten("deepseek-v3", tmp_path, keys)).gguf)
    assert (config.count("n_group"), config.count("topk_group")) == groups


@pytest.mark.parametrize(
    ("experts", "recorded", "read"), [(384, None, 1), (384, 32.0, 32), (256, None, None)]
)
def test_an_older_file_of_kimi_k2_gets_its_yarn_back(experts, recorded, read, tmp_path):
    keys = {"block_count": 61, "expert_count": experts, "rope.scaling.yarn_beta_fast": recorded}
    config, _ = deepseek.from_gguf(open_checkpoint(rewritten("deepseek-v3", tmp_path, keys)).gguf)
    assert config.values["rope_parameters"].get("beta_fast") == read


def test_ling_from_a_fork_keeps_its_last_layer(tmp_path):
    def renamed(name):
        return name.replace("ssm_f_a", "ssm_f").replace("ssm_g_a", "ssm_g")

    path = rewritten("ling-3", tmp_path, {"nextn_predict_layers": 1}, rename=renamed)
    assert_matches(path, tiny_model("ling-3"))


@pytest.mark.parametrize("stored", [[], ["attn_norm", "nextn.enorm"]])
def test_lings_layer_for_multi_token_prediction_is_skipped(stored, tmp_path):
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.head_count_kv": [0, 1, 1]}
    tensors = [(f"blk.2.{name}.weight", np.ones(32, np.float32), None) for name in stored]
    assert_matches(rewritten("ling-3", tmp_path, keys, tensors), tiny_model("ling-3"))


def test_a_file_of_ling_flash_must_have_its_limits(tmp_path):
    def restored(limits):
        keys = {"block_count": 42, "embedding_length": 2560, "attention.head_count_kv": [0, 1] * 21}
        path = rewritten("ling-3", tmp_path, keys | {"swiglu_clamp_exp": limits})
        return ling.from_gguf(open_checkpoint(path).gguf)[0]

    limits = [0.0] * 35 + [4.0] * 7
    assert restored(limits).values["expert_swiglu_limit_list"] == limits
    with pytest.raises(LoadError, match="swiglu_clamp_exp is missing"):
        restored(None)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v2", "norm_topk_prob", True),
        ("deepseek-v2", "rope_interleave", False),
        ("deepseek-v2", "scoring_func", "sigmoid"),
        ("deepseek-v2", "topk_method", "noaux_tc"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "num_key_value_heads", 1),
        ("deepseek-v3", "n_group", 3),
        ("glm-4.7-flash", "mlp_layer_types", ["dense"]),
        ("glm-4.7-flash", "partial_rotary_factor", 0.5),
        ("ling-3", "architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("ling-3", "kda_safe_gate", False),
        ("ling-3", "rope_interleave", False),
        ("ling-3", "kda_lower_bound", 1),
        ("ling-3", "partial_rotary_factor", 0.25),
        ("ling-3", "use_kda_lora", True),
        ("ling-3", "expert_swiglu_limit_list", [4]),
        ("ling-3", "share_expert_swiglu_limit_list", [0, -4]),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(name, key, value):
    with pytest.raises(LoadError, match=key):
        build_model(dummy_checkpoint(changed(name, {key: value})))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.temperature_scale", 0.1),
        ("attention.key_length_mla", 8),
        ("expert_gating_func", 4),
        ("expert_weights_norm", True),
    ],
)
def test_a_gguf_key_that_is_not_computed_is_refused_by_name(key, value, tmp_path):
    with pytest.raises(LoadError, match=key):
        build_model(open_checkpoint(rewritten("deepseek-v2", tmp_path, {key: value})))
