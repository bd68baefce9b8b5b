"""Adapters give the logits that PEFT gives, in either format and on either kind of model."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from shunter.errors import LoadError
from shunter.settings import Quantization, Streaming
from tests.adapters.support import CONVERTED, PROJECTIONS, adapted_logits, everywhere, trained
from tests.models.reference import transformers_logits
from tests.support.models import tiny_gguf, tiny_model
from tests.vision.tiny import converted, tiny_vision_model

LLAMA = "llama-biased"
SHARED_EXPERT = ["shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"]
FORMATS = pytest.mark.parametrize("stored", [tiny_model, tiny_gguf])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)


@FORMATS
@pytest.mark.parametrize("is_gguf", [False, True])
def test_either_format_of_adapter_fits_either_format_of_model(stored, is_gguf):
    folder, theirs = everywhere()
    assert np.abs(theirs - transformers_logits(tiny_model(LLAMA))).max() > 1
    assert_close(adapted_logits(stored(LLAMA), CONVERTED if is_gguf else folder), theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 5},
        {"rank_pattern": {"q_proj": 33, r"^model\.layers\.1\.mlp\.up_proj": 1, "proj": 2}},
        {"alpha_pattern": {"layers.0.self_attn.v_proj": 40, "v_proj": -3}},
        {"target_modules": "all-linear", "layers_to_transform": None, "lora_dropout": 0.5},
        {"target_modules": ["down_proj"], "layers_to_transform": [1]},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_an_option_means_what_it_does_in_peft(options):
    folder, theirs = trained(tiny_model(LLAMA), **options)
    assert_close(adapted_logits(tiny_model(LLAMA), folder), theirs)


@FORMATS
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        ("qwen3.5", {}),  # A head's query and its gate are one projection.
        ("qwen2-moe", {"target_modules": SHARED_EXPERT}),
        ("gemma3", {"target_modules": ["embed_tokens"]}),  # It is scaled, and tied to the head.
        ("gemma3", {"target_modules": ["lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_fused_and_tied_matrices_are_adapted_as_their_modules_are(stored, name, options):
    folder, theirs = trained(tiny_model(name), **options)
    assert_close(adapted_logits(stored(name), folder), theirs)


def test_an_adapter_applies_while_experts_are_streamed():
    model = tiny_model("qwen2-moe")
    folder, theirs = trained(model, target_modules=[*SHARED_EXPERT, "q_proj"])
    streamed = adapted_logits(model, folder, streaming=Streaming(forced=True))
    assert np.array_equal(streamed, adapted_logits(model, folder))
    assert_close(streamed, theirs)


def test_beside_quantised_weights_an_adapter_adds_no_more_error_than_they_have():
    folder, theirs = trained(model := tiny_model(LLAMA))
    untrained = trained(model, size=0)
    errors = [
        np.abs(adapted_logits(model, each, quantization=Quantization.INT8) - logits).mean()
        for each, logits in ((folder, theirs), untrained)
    ]
    assert 0 < errors[0] < 1.5 * errors[1] < np.abs(theirs - untrained.logits).mean() / 5


def test_a_model_that_reads_images_takes_an_adapter_of_its_language_model_only():
    def network():
        return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    folder = tiny_vision_model("gemma3")
    text = trained(network(), target_modules=rf".*language_model.*({'|'.join(PROJECTIONS)})")
    for model in folder, converted("gemma3")[0]:
        assert_close(adapted_logits(model, text.folder), text.logits)
    with pytest.raises(LoadError, match=r"vision_tower.* nor a vision tower"):
        adapted_logits(folder, trained(network()).folder)
