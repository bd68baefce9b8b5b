"""A GGUF file's metadata, under the keys of `config.json` and `generation_config.json`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shunter.checkpoints.config import Config
from shunter.checkpoints.gguf.container import Gguf
from shunter.errors import LoadError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Architecture:
    """What llama.cpp's converter does to a family, and what it leaves unsaid."""

    model_type: str
    sparse_model_type: str | None = None
    """If a file with experts belongs to another family."""
    mlp: str = "mlp"
    """What the family calls its routed MLP."""
    router: str = "gate"
    pairs_adjacent: bool = False
    """The rows of q and k are reordered so that RoPE pairs neighbours."""
    hybrid: bool = False
    implied: Mapping[str, object] = field(default_factory=dict)
    implied_rope: Mapping[str, object] = field(default_factory=dict)
    neutral: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Like `_NEUTRAL`, for keys that have a meaning in this architecture alone."""


_ARCHITECTURES = {
    "llama": Architecture("llama", "mixtral", "block_sparse_moe", pairs_adjacent=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", implied={"norm_topk_prob": True}),
    **dict.fromkeys(
        ("granite", "granitemoe"),
        Architecture(
            "granite",
            "granitemoe",
            "block_sparse_moe",
            "router.layer",
            pairs_adjacent=True,
            neutral={"rope.scaling.finetuned": (True,)},  # Here it is the switch for RoPE.
        ),
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        router="router",
        implied_rope={"truncate": False},
        neutral={"attention.sliding_window_pattern": (2,)},
    ),
    "qwen35": Architecture("qwen3_5_text", hybrid=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", hybrid=True),
}

_REQUIRED = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL = {
    "intermediate_size": "feed_forward_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
}
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_HYBRID = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_ROPE = {
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Keys that change the output in ways that no family here has, and the values that do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "expert_gating_func": (1,),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (1.0, 0.0),
    "rope.scaling.attn_factor": (1.0,),
    "rope.scaling.yarn_ext_factor": (1.0,),
    "rope.scaling.yarn_log_multiplier": (0.0,),
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}


def find_architecture(file: Gguf) -> Architecture:
    if file.metadata.text("general.architecture") == "clip":
        raise LoadError(f"{file.files[0]} is a vision projector: pass it as --mmproj, with a model")
    if file.metadata.text("general.type", "model") == "adapter":
        raise LoadError(
            f"{file.files[0]} is an adapter, which Shunter cannot apply: "
            "merge it into its model with llama-export-lora"
        )
    return file.metadata.choice("general.architecture", _ARCHITECTURES)


def read_config(file: Gguf, architecture: Architecture) -> Config:
    own = file.metadata.under(file.metadata.text("general.architecture"))
    for key, neutral in {**_NEUTRAL, **architecture.neutral}.items():
        own.only(key, *neutral)
    if "token_embd.weight" not in file.tensors:
        raise LoadError(f"tensor token_embd.weight is missing from {file.files[0]}")
    values: dict[str, Any] = {name: own.count(key) for name, key in _REQUIRED.items()}
    heads = values["num_attention_heads"]
    head_size = own.count("attention.key_length", max(values["hidden_size"] // heads, 1))
    for key in ("attention.key_length_swa", "attention.value_length_swa"):
        own.only(key, head_size)
    # Blocks for drafting follow the model's own.
    layers = own.count("block_count") - own.count("nextn_predict_layers", 0, least=0)
    # To llama.cpp, a multiplier of zero is none at all.
    values["attention_multiplier"] = head_size**-0.5
    values |= {name: value for name, value in _renamed(own, _MULTIPLIERS).items() if value}
    values |= _renamed(own, _OPTIONAL) | {
        "model_type": architecture.model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": layers,
        "num_key_value_heads": own.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_parameters": {**architecture.implied_rope, **_rope(file, own, head_size)},
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in file.tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        **architecture.implied,
    }
    if own.count("expert_count", 0, least=0):
        values |= _renamed(own, _EXPERTS)
        values["model_type"] = architecture.sparse_model_type or architecture.model_type
    if architecture.hybrid:
        values |= _hybrid(own, layers)
    return Config(values, own.origin)


def read_generation(file: Gguf) -> Config:
    sampling = file.metadata.under("general.sampling")
    # Stored as float32: 0.7 should not come back as 0.699999988.
    values = {
        name: round(sampling.number(key), 6) for name, key in _SAMPLING.items() if key in sampling
    }
    if "top_k" in values:
        values["top_k"] = int(values["top_k"])
    return Config(values, sampling.origin)


def _rope(file: Gguf, own: Config, head_size: int) -> dict[str, Any]:
    kinds = {"none": "default", "linear": "linear", "yarn": "yarn"}
    rope = {"rope_theta": 10_000.0} | _renamed(own, _ROPE)
    if factor := own.number(own.spelling("rope.scaling.factor", "rope.scale_linear"), 0):
        rope["factor"] = factor
    kind = own.choice("rope.scaling.type", kinds, "linear" if factor else "none")
    # The converter writes one key for two of the config's. `attention_factor` is YaRN's magnitude,
    # which is more than 1. `attn_factor` damps it, and neither transformers nor llama.cpp reads it.
    if (magnitude := own.number("rope.scaling.yarn_attn_factor", 1)) > 1:
        rope["attention_factor"] = magnitude
    elif "rope.scaling.yarn_attn_factor" in own:
        log.warning(
            "yarn_attn_factor %.3g is read as attn_factor, which has no effect. If the model's "
            "config.json calls it attention_factor, serve that folder instead",
            magnitude,
        )
    columns = own.count("rope.dimension_count", head_size)
    own.only("rope.dimension_count_swa", columns)
    own.only("rope.freq_base_swa", rope["rope_theta"])
    settings = {**rope, "rope_type": kind, "partial_rotary_factor": columns / head_size}
    if factors := file.tensors.get("rope_freqs.weight"):
        if factors.size > head_size:
            raise LoadError(f"tensor {factors.name} has more values than a head has columns")
        if kind != "default" and factor != 1:
            raise own.error("rope.scaling.factor", f"cannot be combined with {factors.name}")
        settings |= {"rope_type": "listed", "factors": factors.floats().tolist()}
    return settings


def _hybrid(own: Config, layers: int) -> dict[str, Any]:
    values: dict[str, Any] = {name: own.count(key) for name, key in _HYBRID.items()}
    values["linear_value_head_dim"] = own.count("ssm.inner_size") // own.count("ssm.time_step_rank")
    values["linear_value_heads_tiled"] = True
    values["full_attention_interval"] = own.count("full_attention_interval", 4)
    if "attention.recurrent_layers" in own:
        recurrent = own.list_of(bool, "attention.recurrent_layers")[:layers]
        values["layer_types"] = [("full_attention", "linear_attention")[each] for each in recurrent]
    return values


def _renamed(config: Config, keys: Mapping[str, str]) -> dict[str, Any]:
    return {name: config.values[key] for name, key in keys.items() if key in config}
