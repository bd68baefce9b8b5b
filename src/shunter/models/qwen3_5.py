"""The Qwen3.5 hybrids, dense or with experts: gated delta rule layers among attention layers."""

import logging
from itertools import pairwise

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, ollama
from shunter.models.model import Model
from shunter.plan import Activate, Activation, DeltaRule, GatedMlp, Linear, Op, ShortConv, Tensor

log = logging.getLogger(__name__)

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
GGUF_ARCHITECTURES = ("qwen35", "qwen35moe")

_LAYER_TYPES = ("linear_attention", "full_attention")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    # Releases come with a vision tower and a layer for multi-token prediction. Text needs neither.
    weights.skip("model.visual.*", "mtp.*", *ollama.BUNDLED)
    config = checkpoint.config
    if "text_config" in config:
        if "rope_scaling" in config:
            log.warning("rope_scaling has no effect: RoPE is set in text_config.rope_parameters")
        config = config.section("text_config")
    nested = "model.language_model.embed_tokens.weight" in weights
    hidden = backbone(config, weights / ("model.language_model" if nested else "model"))
    return blocks.language_model(checkpoint, weights, hidden, config)


def backbone(config: Config, weights: Weights) -> Op:
    """From tokens to the final norm."""
    config = config.with_defaults(partial_rotary_factor=0.25, head_dim=256)
    config.only("hidden_act", "silu")
    norm = blocks.RmsNorm.of(config, offset=1.0)
    # The three axes of its multimodal RoPE agree on text, which leaves plain RoPE.
    attention = blocks.SelfAttention(config, partial_rope=True, head_norm=norm, gated=True)
    mlp = _sparse_mlp if "num_experts" in config else blocks.gated_mlp
    layers = blocks.layers(config, weights)
    interval = config.count("full_attention_interval", 4)
    usual = [_LAYER_TYPES[(index + 1) % interval == 0] for index in range(len(layers))]

    x = blocks.embed(config, weights)
    for layer, kind in zip(layers, blocks.layer_types(config, _LAYER_TYPES, usual), strict=True):
        normed = norm(x, layer / "input_layernorm")
        if kind == "full_attention":
            x += attention(normed, layer / "self_attn")
        else:
            x += _delta_net(normed, layer / "linear_attn", config)
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    return norm(x, weights / "norm")


def _delta_net(x: Op, weights: Weights, config: Config) -> Op:
    key_heads, key_size = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
    heads, size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"does not divide {heads} value heads")
    bounds = [0, key_heads * key_size, 2 * key_heads * key_size]
    bounds.append(columns := bounds[-1] + heads * size)
    length = config.count("linear_conv_kernel_dim")
    fused = weights.take("in_proj_qkv.weight", columns, x.width)
    taps = weights.take("conv1d.weight", columns, 1, length).reshaped(columns, length)
    q, k, v = (
        Activate(ShortConv(Linear(x, fused.rows(*part)), taps.rows(*part)), Activation.SILU)
        for part in pairwise(bounds)
    )
    decay = blocks.linear(x, weights / "in_proj_a", heads)
    strength = blocks.linear(x, weights / "in_proj_b", heads)
    log_rate = weights.take("A_log", heads)
    rate = Tensor.of(-np.exp(log_rate.floats().astype(np.float64)), log_rate.name)
    # GGUF reorders the value heads, and quantised columns of `out_proj` cannot be moved back.
    tiled = config.flag("linear_value_heads_tiled", False)
    key_head_of = tuple(h % key_heads if tiled else h * key_heads // heads for h in range(heads))
    decay_bias = weights.take("dt_bias", heads)
    mixed = DeltaRule(q, k, v, decay, strength, rate, decay_bias, key_size, size, key_head_of)

    normed = blocks.RmsNorm.of(config)(mixed, weights / "norm", size)
    gate = Activate(blocks.linear(x, weights / "in_proj_z", mixed.width), Activation.SILU)
    return blocks.linear(normed * gate, weights / "out_proj", x.width)


def _sparse_mlp(x: Op, weights: Weights, config: Config) -> Op:
    routed = blocks.SparseMoe(config)(x, weights)
    inner = config.count("shared_expert_intermediate_size")
    shared = GatedMlp(x, blocks.take_mlp(weights / "shared_expert", x.width, inner))
    gate = Activate(blocks.linear(x, weights / "shared_expert_gate", 1), Activation.SIGMOID)
    return routed + shared * gate


_GGUF_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GGUF_LAYER = (gguf.ATTENTION | gguf.MLP | gguf.experts()) | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's name.
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}


def from_gguf(file: Gguf) -> gguf.Restored:
    own, sparse = file.hyperparameters, gguf.has_experts(file)
    own.only("ssm.v_head_reordered", True)
    config = gguf.decoder_config(file, "qwen3_5_moe_text" if sparse else "qwen3_5_text", _GGUF_KEYS)
    heads, width = own.count("ssm.time_step_rank"), own.count("ssm.inner_size")
    config = config.updated(linear_value_head_dim=width // heads, linear_value_heads_tiled=True)
    if flags := gguf.per_layer(own, "attention.recurrent_layers"):
        config = config.updated(layer_types=[_LAYER_TYPES[not recurrent] for recurrent in flags])
    elif 0 in (kv_heads := gguf.per_layer(own, "attention.head_count_kv")):  # As Ollama marks them.
        kinds = [_LAYER_TYPES[count > 0] for count in kv_heads]
        config = config.updated(layer_types=kinds, num_key_value_heads=max(kv_heads))

    file = gguf.split(file, "attn_qkv_gate", "attn_qkv", {"attn_gate": width})
    file = gguf.split(file, "ssm_beta_alpha", "ssm_beta", {"ssm_alpha": heads})
    return config, gguf.edit(
        gguf.decoder_tensors(file, config, _GGUF_LAYER, ollama.BUNDLED),
        {
            "*.A_log": gguf.log_rate,
            "*.conv1d.weight": lambda taps: taps.reshaped(taps.shape[0], 1, *taps.shape[1:]),
            "*.shared_expert_gate.weight": lambda gate: gate.reshaped(1, gate.size),
            "*.linear_attn.norm.weight": lambda weight: weight,  # This one is not an offset.
            "*norm.weight": gguf.minus_one,
        },
    )
