"""Qwen's users extend the window by adding YaRN to a config whose length they leave alone."""

import numpy as np
import pytest

from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import CONFIGS, edited, logits, tiny_gguf, tiny_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
HYBRID_ROPE = CONFIGS["qwen3.5"]["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("qwen2", {"rope_scaling": YARN | {"type": "yarn"}}),
        ("qwen3", {"rope_scaling": YARN | {"rope_type": "yarn"}}),
        ("qwen3-moe", {"rope_scaling": YARN | {"rope_type": "yarn"}}),
        ("qwen3.5", {"rope_parameters": HYBRID_ROPE | YARN | {"rope_type": "yarn"}}),
    ],
)
def test_logits_match_past_the_original_window(name, edit, tmp_path):
    # Like Qwen3's, the length is a little more than the original context.
    folder = edited(tiny_model(name), tmp_path, edit | {"max_position_embeddings": 40})
    source = tiny_gguf(name)
    architecture = open_checkpoint(source).gguf.metadata.text("general.architecture")
    converted = {
        "context_length": 40,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 32,
    }
    metadata = {f"{architecture}.{key}": value for key, value in converted.items()}
    for model in folder, rewrite_gguf(source, tmp_path / "m.gguf", metadata):
        (ours,) = logits(model, "cpu", [PROMPT], max_model_len=128)
        np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)
        with pytest.raises(LoadError, match="more than the model's 128 positions"):
            logits(model, "cpu", [PROMPT], max_model_len=129)


@pytest.mark.parametrize(
    ("longest", "original", "factor", "context"),
    [
        pytest.param(32_768, 32_768, 4.0, 131_072, id="Qwen2.5"),
        pytest.param(40_960, 32_768, 4.0, 131_072, id="Qwen3"),
        pytest.param(40_960, 32_768, 1.0, 40_960, id="no stretch"),
        pytest.param(131_072, 32_768, 4.0, 131_072, id="Unsloth's 128K"),
        pytest.param(131_072, 4096, 32.0, 131_072, id="gpt-oss"),
        pytest.param(163_840, 4096, 40, 163_840, id="DeepSeek"),
        pytest.param(40_960, 32_768, 1e30, 2**31 - 1, id="absurd"),
    ],
)
def test_the_factor_counts_once(longest, original, factor, context):
    yarn = {"type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    config = CONFIGS["qwen3"] | {"max_position_embeddings": longest, "rope_scaling": yarn}
    assert build_model(dummy_checkpoint(config)).context_length == context


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "lfm2", "mixtral", "gpt-oss"])
def test_an_edit_that_would_lose_the_base_is_refused(name):
    """Version 5 of transformers saves the base in `rope_parameters`, and reads only one section."""
    saved = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    config = CONFIGS[name] | saved | {"rope_scaling": YARN | {"rope_type": "yarn"}}
    with pytest.raises(LoadError, match="rope_scaling would replace rope_parameters"):
        build_model(dummy_checkpoint(config))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("model_type", "name"),
    [("qwen3_5", "qwen3.5"), ("gemma3", "gemma3"), ("gemma4", "gemma4-e"), ("mistral3", "mistral")],
)
def test_an_edit_beside_the_text_config_is_reported(model_type, name, key, caplog):
    config = {"model_type": model_type, "text_config": CONFIGS[name], key: YARN}
    assert build_model(dummy_checkpoint(config)).context_length == 1024
    assert f"{key} has no effect: RoPE is set in text_config" in caplog.text
