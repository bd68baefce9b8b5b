import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.models import build_model, load_model
from shunter.plan import Attention, DType, Tensor
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import (
    BACKENDS,
    CONFIGS,
    edited,
    logits,
    tiny_model,
    write_model,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CONFIGS)
def test_family_matches_transformers(name, backend):
    (ours,) = logits(tiny_model(name), backend, [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model(name)), atol=1e-4)


LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5, 3, 4],
    "long_factor": [9.0] * 8,
    "original_max_position_embeddings": len(PROMPT),
}


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"rope_scaling": LONGROPE}, len(PROMPT)),
        ({"rope_scaling": LONGROPE | {"factor": 3.0}}, len(PROMPT)),
        ({"rope_scaling": LONGROPE | {"attention_factor": 1.5}}, len(PROMPT)),
        ({"rope_scaling": LONGROPE, "original_max_position_embeddings": 100}, 100),
        ({"original_max_position_embeddings": 100}, 1024),
    ],
)
def test_rope_that_depends_on_the_original_context_matches(settings, context, tmp_path):
    folder = edited(tiny_model("llama-yarn"), tmp_path, settings)
    assert build_model(open_checkpoint(folder)).context_length == context
    (ours,) = logits(folder, "cpu", [PROMPT], max_model_len=None)
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe"])
def test_shards_of_fused_experts_that_transformers_saved_match(name, backend, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    network.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=False)
    checkpoint = open_checkpoint(tmp_path)
    assert "model.layers.0.mlp.experts.gate_up_proj" in checkpoint.tensors
    assert len({tensor.extents[0].path for tensor in checkpoint.tensors.values()}) > 1

    (ours,) = logits(tmp_path, backend, [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model(name)), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_qwen3_5_is_served_from_a_release_with_a_vision_tower(backend, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=AutoConfig.from_pretrained(tiny_model("qwen3.5")).to_dict(),
        vision_config=vision | {"out_hidden_size": 64},
        tie_word_embeddings=True,
    )
    network = AutoModelForImageTextToText.from_config(config)
    text = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3.5"))
    network.model.language_model.load_state_dict(text.model.state_dict())
    network.save_pretrained(tmp_path)

    (ours,) = logits(tmp_path, backend, [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("qwen3.5")), atol=1e-4)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", ["mistral-unwindowed", "ministral3"])
def test_mistral_is_served_from_a_release_with_a_vision_tower(name, as_published, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=AutoConfig.from_pretrained(tiny_model(name)).to_dict(),
        vision_config=vision | {"model_type": "pixtral", "num_attention_heads": 2},
    )
    network = AutoModelForImageTextToText.from_config(config)
    text = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    network.model.language_model.load_state_dict(text.model.state_dict())
    network.save_pretrained(tmp_path, save_original_format=as_published)

    (ours,) = logits(tmp_path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model(name)), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_in_mxfp4_matches_its_dequantised_self(backend, tmp_path):
    random = np.random.default_rng(0)
    packed, plain = {}, {}
    for name, stack in open_checkpoint(tiny_model("gpt-oss")).tensors.items():
        if name.endswith(("gate_up_proj", "down_proj")):
            count, columns, rows = stack.shape
            blocks = random.integers(0, 256, (count, rows, columns // 32, 16), np.uint8)
            scales = random.integers(120, 124, blocks.shape[:-1], np.uint8)
            values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
            plain[name] = Tensor.of(values.float().cpu().numpy())
            packed |= {
                name: None,
                f"{name}_blocks": _bytes(blocks),
                f"{name}_scales": _bytes(scales),
            }
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    packed_folder = edited(tiny_model("gpt-oss"), tmp_path / "packed", settings, packed)
    plain_folder = edited(tiny_model("gpt-oss"), tmp_path / "plain", tensors=plain)

    packed_model, plain_model = map(
        build_model, map(open_checkpoint, (packed_folder, plain_folder))
    )
    assert packed_model.parameter_count == plain_model.parameter_count
    for ours, theirs in zip(packed_model.plan.tensors, plain_model.plan.tensors, strict=True):
        np.testing.assert_array_equal(ours.floats(), theirs.floats())
    # Quantised weights may meet 8-bit activations, which can flip a close choice of expert.
    (ours,) = logits(packed_folder, backend, [PROMPT])
    assert np.median(abs(ours - transformers_logits(plain_folder))) < 0.01


def _bytes(values):
    return Tensor("", DType.U8, values.shape, (), lambda: values)


@pytest.mark.parametrize("name", [name for name in CONFIGS if "moe" in name] + ["mixtral"])
def test_each_expert_reads_only_its_own_bytes(name):
    for layer in build_model(open_checkpoint(tiny_model(name))).plan.expert_layers:
        for tensor in layer.tensors:
            assert [extent.size for extent in tensor.extents] == [tensor.nbytes]


@pytest.mark.parametrize(
    ("name", "settings", "windows"),
    [
        ("mistral", {}, [4096, 4096]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("gpt-oss", {}, [128, None]),
        ("llama", {"sliding_window": 21}, [None, None]),
        ("qwen3", {"sliding_window": 21}, [None, None]),
    ],
)
def test_windows_default_as_they_do_in_transformers(name, settings, windows):
    config = {key: value for key, value in CONFIGS[name].items() if key != "sliding_window"}
    plan = build_model(dummy_checkpoint(config | settings)).plan
    assert [op.window for op in plan.ops if isinstance(op, Attention)] == windows


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", ALTERNATING | {"use_sliding_window": True}),
        ("mistral", {"use_sliding_window": False}),
        ("mistral", {"max_window_layers": 1}),
        ("mistral", ALTERNATING),
        ("mistral", ALTERNATING | {"model_type": "ministral"}),
        ("mixtral", ALTERNATING | {"use_sliding_window": False}),
        ("gpt-oss", {"use_sliding_window": False}),
        ("granite-4", {"intermediate_size": 32, "layer_types": ["full_attention"] * 2}),
        ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_theta": 77.0}}),
        (
            "qwen3-yarn",
            {"rope_scaling": CONFIGS["qwen3-yarn"]["rope_scaling"] | {"truncate": None}},
        ),
    ],
)
def test_stray_and_empty_settings_are_read_as_transformers_reads_them(name, settings, tmp_path):
    folder = edited(tiny_model(name), tmp_path, settings)
    (ours,) = logits(folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)


@pytest.mark.parametrize("change", [0, 1], ids=["a copy", "its last value differs"])
def test_head_stored_despite_tying_is_used_unless_it_is_a_copy(change, tmp_path):
    source = write_model(CONFIGS["llama"] | {"vocab_size": 1100}, tmp_path / "source")
    head = open_checkpoint(source).tensors["model.embed_tokens.weight"].floats()
    head[-1, -1] += change
    folder = edited(source, tmp_path, tensors={"lm_head.weight": Tensor.of(head)})
    assert load_model(open_checkpoint(folder))[1].skipped == (() if change else ("lm_head.weight",))
    (ours,) = logits(folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)
