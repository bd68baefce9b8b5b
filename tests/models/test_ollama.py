"""Files as Ollama's converter writes them.

Each is one of llama.cpp's, changed in the ways that Ollama's source and its users' load logs show.
"""

import gguf
import numpy as np
import pytest

from shunter.checkpoints import open_checkpoint
from shunter.errors import LoadError
from shunter.models import build_model, load_model
from tests.checkpoints.gguf_files import write_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import GGUF_FILES, VOCAB_SIZE, edited, logits, tiny_gguf, tiny_model

NAMES = {
    "gptoss": {
        "attn_output": "attn_out",
        "attn_sinks.weight": "attn_sinks",
        "post_attention_norm": "ffn_norm",
    },
    **{architecture: {"ssm_dt.bias": "ssm_dt"} for architecture in ("qwen35", "qwen35moe")},
}
TOWER = ("v.blk.0.attn_q.weight", "v.merger.norm.weight", "mm.linear_1.weight")
MTP = (
    "mtp.fc.weight",
    "mtp.layers.0.attn_norm.weight",
    "mtp.layers.0.mlp.experts.0.up_proj.weight",
)
EMPTY_SCALING = {
    "rope.scaling.type": "",
    **{f"rope.scaling.{key}": 0.0 for key in ("factor", "yarn_beta_fast", "yarn_beta_slow")},
}
HYBRID = {
    "attention.head_count_kv": [0, 2, 0],
    "attention.recurrent_layers": None,
    "full_attention_interval": None,
    "rope.dimension_sections": [3, 3, 2],
    "rope.mrope_interleaved": True,
    "ssm.v_head_reordered": True,
    "vision.block_count": 1,
}


def blob(file, parent, keys=(), extra=(), architecture=None):
    """`keys` go under the architecture's name, and None removes one. `extra` names tensors."""
    reader = gguf.GGUFReader(tiny_gguf(file))
    stored = {key: field.contents() for key, field in reader.fields.items()}
    source = stored["general.architecture"]
    architecture = architecture or source
    own = {key.partition(".")[2]: stored[key] for key in stored if key.startswith(f"{source}.")}
    own |= dict(keys)
    metadata = {f"{architecture}.{key}": own[key] for key in own if own[key] is not None}
    metadata |= {key: stored[key] for key in stored if key.startswith("tokenizer.ggml.")}
    metadata["tokenizer.ggml.scores"] = list(map(float, range(VOCAB_SIZE)))

    tensors = [(name, np.ones((2, 32), np.float32), None) for name in extra]
    for tensor in reader.tensors:
        name = tensor.name
        for old, new in NAMES.get(architecture, {}).items():
            name = name.replace(old, new)
        tensors.append((name, tensor.data, tensor.tensor_type))
    return write_gguf(parent / f"sha256-{'ab' * 32}", architecture, metadata, tensors)


@pytest.mark.parametrize(
    ("file", "architecture", "keys", "extra"),
    [
        ("llama-llama3", "llama", {"attention.head_dim": 16}, ()),
        ("qwen2", "qwen2", {}, ()),
        ("mistral", "mistral3", {"vision.block_count": 1}, TOWER),
        ("mistral", "mistral3", EMPTY_SCALING, TOWER),
        ("ministral3", "mistral3", {}, TOWER),
        ("gpt-oss", "gptoss", {"rope.scaling.type": None, "expert_feed_forward_length": None}, ()),
        ("qwen3-moe", "qwen3moe", {"expert_feed_forward_length": None}, ()),
        ("qwen3.5", "qwen35", HYBRID, TOWER + MTP),
        ("qwen3.5-moe", "qwen35moe", HYBRID | {"feed_forward_length": 0}, TOWER + MTP),
    ],
)
def test_blob_matches_transformers_on_its_source(file, architecture, keys, extra, tmp_path):
    path = blob(file, tmp_path, keys, extra, architecture)
    assert load_model(open_checkpoint(path))[1].skipped == tuple(sorted(extra))
    (ours,) = logits(path, "cpu", [PROMPT])
    source = tiny_model(GGUF_FILES[file][0])
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)


def test_route_weights_are_not_renormalised_if_the_blob_says_so(tmp_path):
    (ours,) = logits(blob("qwen3-moe", tmp_path, {"norm_top_k_prob": False}), "cpu", [PROMPT])
    source = edited(tiny_model("qwen3-moe"), tmp_path, {"norm_topk_prob": False})
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "architecture", "keys", "extra", "fault"),
    [
        ("gpt-oss", "gptoss", {}, ["blk.0.ffn_gate_up_exps.weight"], "fused"),
        ("gpt-oss", "gptoss", {}, ["blk.0.attn_qkv.weight"], "fused"),
        ("llama-biased", "llama", {}, (), "biases"),
        ("qwen3-yarn", "qwen3", {"rope.scaling.original_context_length": None}, (), "YaRN"),
        ("ministral3", "mistral3", {"rope.scaling.beta_fast": 32.0}, (), "Ministral 3"),
    ],
)
def test_layout_that_is_not_read_is_named(file, architecture, keys, extra, fault, tmp_path):
    with pytest.raises(LoadError, match=f"layout of Ollama's .*{fault}.* llama.cpp's converter"):
        build_model(open_checkpoint(blob(file, tmp_path, keys, extra, architecture)))
