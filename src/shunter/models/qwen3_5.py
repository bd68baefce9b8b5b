"""The Qwen3.5 hybrids, dense or with experts: gated delta rule layers among attention layers."""

from itertools import pairwise

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Weights
from shunter.models import blocks
from shunter.models.model import Model
from shunter.plan import Activate, Activation, DeltaRule, GatedMlp, Linear, Op, ShortConv, Tensor

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    # Releases come with a vision tower and a layer for drafting. Text needs neither.
    weights.skip("model.visual.*", "mtp.*")
    config = checkpoint.config
    if "text_config" in config:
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
    kinds = ("linear_attention", "full_attention")
    interval = config.count("full_attention_interval", 4)
    usual = [kinds[(index + 1) % interval == 0] for index in range(len(layers))]

    x = blocks.embed(config, weights)
    for layer, kind in zip(layers, blocks.layer_types(config, kinds, usual), strict=True):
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
    routed = blocks.Mixture(config)(x, weights)
    inner = config.count("shared_expert_intermediate_size")
    shared = GatedMlp(x, blocks.take_mlp(weights / "shared_expert", x.width, inner))
    gate = Activate(blocks.linear(x, weights / "shared_expert_gate", 1), Activation.SIGMOID)
    return routed + shared * gate
