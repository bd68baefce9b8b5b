"""The forms in which Phi-3, Ministral 3, SmolLM3, Qwen's experts and GPT-2 are published."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import Attention, Tensor
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import CONFIGS, edited, logits, tiny_gguf, tiny_model, write_model

LONGROPE = CONFIGS["phi4-mini"]["rope_scaling"]


def assert_matches(model, source, prompt=PROMPT, **settings):
    (ours,) = logits(model, "cpu", [prompt], **settings)
    np.testing.assert_allclose(ours, transformers_logits(source, prompt), atol=1e-4)


def windows(checkpoint):
    return {op.window for op in build_model(checkpoint).plan.ops if isinstance(op, Attention)}


@pytest.mark.parametrize("source", [tiny_model, tiny_gguf])
def test_longrope_keeps_to_its_short_factors_unless_more_is_asked_for(source, caplog):
    assert build_model(open_checkpoint(source("phi4-mini"))).context_length == 48
    assert "--max-model-len can raise it to 1024" in caplog.text
    for window in None, 48:
        short = PROMPT[:48]
        assert_matches(source("phi4-mini"), tiny_model("phi4-mini"), short, max_model_len=window)
    assert_matches(source("phi4-mini"), tiny_model("phi4-mini"), PROMPT[:49], max_model_len=49)


def test_long_factors_that_do_not_fit_are_named(tmp_path):
    scaling = {"rope_scaling": LONGROPE | {"long_factor": [1.0]}}
    with pytest.raises(LoadError, match=r"rope_scaling.long_factor must be a list of 6"):
        logits(edited(tiny_model("phi4-mini"), tmp_path, scaling), "cpu", [PROMPT])


def test_longrope_is_known_by_its_first_name(tmp_path):
    folder = edited(tiny_model("phi4-mini"), tmp_path, {"rope_scaling": LONGROPE | {"type": "su"}})
    assert_matches(folder, tiny_model("phi4-mini"))


@pytest.mark.parametrize(
    ("context", "stored", "window"),
    [(4096, None, 2047), (4096, 0, None), (16384, None, None), (131072, 262144, None)],
)
def test_the_window_of_a_phi_file_is_that_of_its_release(context, stored, window, tmp_path):
    metadata = {"phi3.context_length": context, "phi3.attention.sliding_window": stored}
    path = rewrite_gguf(tiny_gguf("phi3"), tmp_path / "m.gguf", metadata)
    assert windows(open_checkpoint(path)) == {window}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1, 1]}),
        ("smollm3", {"no_rope_layer_interval": 3}),
        ("qwen2-moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "qkv_bias": False}),
        ("qwen3-next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3.5-moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 64}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    ],
)
def test_settings_that_no_tiny_model_has_match(name, settings, tmp_path):
    folder = write_model(CONFIGS[name] | settings, tmp_path)
    assert_matches(folder, folder)


@pytest.mark.parametrize(
    "name",
    [
        *("gemma3", "gemma4-e", "gemma4-unified", "granite-4-h", "lfm2", "ministral3"),
        *("nemotron-h", "phi3", "qwen2-moe", "qwen3-next", "smollm3"),
    ],
)
def test_a_config_without_a_window_has_that_of_transformers(name):
    config = CONFIGS[name] | {"max_position_embeddings": None}
    usual = AutoConfig.for_model(config["model_type"]).max_position_embeddings
    assert build_model(dummy_checkpoint(config)).context_length == usual


def test_ministral_3_in_fp8_matches_its_dequantised_self(tmp_path):
    """As published: one scale for each matrix, and another for activations, which goes unused."""
    text = AutoConfig.from_pretrained(tiny_model("ministral3")).to_dict()
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config = {"model_type": "mistral3", "text_config": text, "quantization_config": quantization}
    packed, plain = {}, {}
    for name, weight in load_file(tiny_model("ministral3") / "model.safetensors").items():
        stored = f"language_model.{name}"
        packed[stored] = weight
        if name.endswith("proj.weight"):
            scale = packed[f"{stored}_scale_inv"] = weight.abs().max() / 440
            packed[stored] = (weight.float() / scale).to(torch.float8_e4m3fn)
            packed[stored.replace("weight", "activation_scale")] = torch.tensor(0.5).bfloat16()
            plain[name] = Tensor.of((packed[stored].float() * scale.float()).numpy())
    folder = edited(tiny_model("ministral3"), tmp_path / "packed", config)
    save_file(packed, folder / "model.safetensors")
    assert_matches(folder, edited(tiny_model("ministral3"), tmp_path / "plain", tensors=plain))


def test_a_window_too_long_for_a_table_of_query_scales_is_refused():
    with pytest.raises(LoadError, match=r"max_position_embeddings .* more than 16,777,216"):
        build_model(dummy_checkpoint(CONFIGS["ministral3"] | {"max_position_embeddings": 2**30}))


def test_qwen2_moe_matches_from_a_file_without_the_widths_of_its_experts(tmp_path):
    keys = ("expert_feed_forward_length", "expert_shared_feed_forward_length")
    metadata = {f"qwen2moe.{key}": None for key in keys}
    path = rewrite_gguf(tiny_gguf("qwen2-moe"), tmp_path / "m.gguf", metadata)
    assert_matches(path, tiny_model("qwen2-moe"))


def test_qwen3_next_matches_from_a_file_whose_projections_are_still_interleaved(tmp_path):
    """The converter no longer writes these, so the source's matrix is put back here."""
    source = open_checkpoint(tiny_model("qwen3-next"))
    matrix = source.tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"].floats()
    path = rewrite_gguf(
        tiny_gguf("qwen3-next"),
        tmp_path / "m.gguf",
        None,
        [("blk.0.ssm_in.weight", matrix, gguf.GGMLQuantizationType.F32)],
        lambda name: "attn_qkv" not in name and "attn_gate" not in name and name,
    )
    assert_matches(path, tiny_model("qwen3-next"))
