"""LFM2, Granite 4-H and Nemotron-H, beyond the configs that every family's tests cover."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.streaming.test_identity import assert_identical
from tests.support.models import CONFIGS, logits, tiny_gguf, tiny_model, write_model

SPARSE = ["lfm2-moe", "granite-4-h-moe", "nemotron-h-moe", "nemotron-h-latent-moe"]


def changed(name, settings):
    """None removes a key, which transformers does not take for the same as a null."""
    return {key: value for key, value in (CONFIGS[name] | settings).items() if value is not None}


def assert_matches(ours, reference):
    (rows,) = logits(ours, "cpu", [PROMPT])
    np.testing.assert_allclose(rows, transformers_logits(reference), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0], "intermediate_size": None}),
        ("lfm2", {"block_ff_dim": None, "intermediate_size": 32, "rope_theta": None}),
        ("lfm2", {"block_ff_dim": 32, "block_auto_adjust_ff_dim": False, "conv_bias": True}),
        ("lfm2", {"tie_word_embeddings": None, "tie_embedding": False}),
        ("lfm2-moe", {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
        ("lfm2-moe", {"use_expert_bias": False, "num_dense_layers": 0}),
        ("granite-4-h", {"position_embedding_type": "rope", "mamba_d_head": "auto"}),
        ("granite-4-h", {"position_embedding_type": None, "mamba_d_head": None, "mamba_expand": 1}),
        ("granite-4-h", {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 2}),
        ("nemotron-h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
        ("nemotron-h", {"time_step_min": 0.5, "time_step_max": 0.6, "mamba_n_groups": 4}),
        ("nemotron-h-moe", {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}),
        ("nemotron-h-latent-moe", {"norm_topk_prob": False, "mlp_bias": True}),
        (
            "nemotron-h-moe",
            {
                "hybrid_override_pattern": None,
                "num_hidden_layers": None,
                "layers_block_type": ["attention", "mamba", "moe"],
            },
        ),
    ],
)
def test_each_setting_is_read_as_transformers_reads_it(name, settings, tmp_path):
    folder = write_model(changed(name, settings), tmp_path)
    assert_matches(folder, folder)


@pytest.mark.parametrize("name", SPARSE[:3])
def test_the_names_and_the_config_that_transformers_uses_today_match(name, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    network.save_pretrained(tmp_path, save_original_format=False)
    assert any(stored.endswith("experts.down_proj") for stored in open_checkpoint(tmp_path).tensors)
    assert_matches(tmp_path, tiny_model(name))


@pytest.mark.parametrize("source", [tiny_model, tiny_gguf])
@pytest.mark.parametrize("name", SPARSE)
def test_streamed_experts_give_the_same_bits(name, source):
    assert_identical(source(name), 0)


def test_nemotrons_block_for_multi_token_prediction_is_skipped(tmp_path):
    """The tiny model has none to convert, so the file gets the converter's keys for one here."""
    keys = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "attention.head_count_kv": [0, 0, 2, 0, 2],
        "feed_forward_length": [0, 32, 0, 32, 32],
    }
    metadata = {f"nemotron_h_moe.{key}": value for key, value in keys.items()}
    extra = "blk.4.nextn.enorm.weight", np.ones(64, np.float32), None
    path = rewrite_gguf(tiny_gguf("nemotron-h-moe"), tmp_path / "m.gguf", metadata, [extra])
    assert_matches(path, tiny_model("nemotron-h-moe"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lfm2", {"layer_types": ["sliding_attention"] * 3}, "holds 'sliding_attention'"),
        ("granite-4-h", {"time_step_limit": [0.001, 100]}, r"time_step_limit is \[0.001, 100\]"),
        ("granite-4-h", {"position_embedding_type": "alibi"}, 'position_embedding_type is "alibi"'),
        ("granite-4-h", {"mamba_n_groups": 3}, "mamba_n_groups does not divide 4 heads"),
        ("nemotron-h", {"hybrid_override_pattern": "M*-G"}, "hybrid_override_pattern holds 'G'"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, 'mlp_hidden_act is "silu"'),
        ("nemotron-h", {"mamba_hidden_act": "gelu"}, 'mamba_hidden_act is "gelu"'),
        ("nemotron-h", {"sliding_window": 21}, "sliding_window is 21"),
        ("nemotron-h-moe", {"n_group": 3}, "n_group does not divide 4 experts"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(name, settings, message):
    with pytest.raises(LoadError, match=message):
        build_model(dummy_checkpoint(changed(name, settings)))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("lfm2", "lfm2.attention.sliding_window", 21),
        ("lfm2", "lfm2.attention.head_count_kv", None),
        ("lfm2-moe", "lfm2moe.expert_gating_func", 1),
        ("granite-4-h", "granitehybrid.ssm.inner_size", None),
        ("nemotron-h-moe", "nemotron_h_moe.expert_group_count", 3),
        ("nemotron-h-moe", "nemotron_h_moe.expert_used_count", [0, 2, 0, 1]),
    ],
)
def test_a_gguf_key_that_is_not_computed_is_refused_by_name(file, key, value, tmp_path):
    path = rewrite_gguf(tiny_gguf(file), tmp_path / "m.gguf", {key: value})
    with pytest.raises(LoadError, match=key):
        build_model(open_checkpoint(path))
