"""Qwen3-Next: gated delta rule layers among gated attention layers, with Qwen2's experts."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, qwen2_moe
from shunter.models.blocks import gguf, ollama
from shunter.models.model import Model
from shunter.plan import Activate, Activation, DeltaRule, Linear, Op

MODEL_TYPES = ("qwen3_next",)
GGUF_ARCHITECTURES = ("qwen3next",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion(rearranges=("*.linear_attn.*",)))

_LAYER_TYPES = ("linear_attention", "full_attention")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip("mtp.*")  # `qwen3_mtp` reads these.
    config = checkpoint.config.with_defaults(max_position_embeddings=32_768)
    return blocks.language_model(checkpoint, weights, backbone(config, weights / "model"), config)


def backbone(config: Config, weights: Weights, *, interleaved: bool = True) -> Op:
    """From tokens to the final norm. Qwen3.5's delta rule projections are not `interleaved`."""
    config = config.with_defaults(partial_rotary_factor=0.25, head_dim=256, norm_topk_prob=True)
    config.only("hidden_act", "silu")
    norm = blocks.RmsNorm.of(config, offset=1.0)
    attention = blocks.SelfAttention(config, partial_rope=True, head_norm=norm, gated=True)
    layers = blocks.layers(config, weights)
    interval = config.count("full_attention_interval", 4)
    usual = [_LAYER_TYPES[(index + 1) % interval == 0] for index in range(len(layers))]
    kinds = blocks.layer_types(config, _LAYER_TYPES, usual)

    x = blocks.embed(config, weights)
    for index, layer in enumerate(layers):
        normed = norm(x, layer / "input_layernorm")
        if kinds[index] == "full_attention":
            x += attention(normed, layer / "self_attn")
        else:
            x += delta_net(normed, layer / "linear_attn", config, interleaved)
        sparse = "num_experts" in config and qwen2_moe.is_sparse(config, index)
        mlp = qwen2_moe.sparse_mlp if sparse else blocks.gated_mlp
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    return norm(x, weights / "norm")


def delta_net(
    x: Op, weights: Weights, config: Config, interleaved: bool, gate: Activation = Activation.SILU
) -> Op:
    key_heads, key_size = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
    heads, size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"does not divide {heads} value heads")
    widths = [key_heads * key_size, key_heads * key_size, heads * size]
    # The converter separates these four, though it did not at first.
    if interleaved and "in_proj_z.weight" not in weights:
        *qkv, z = _interleaved(x, weights / "in_proj_qkvz", [*widths, heads * size], key_heads)
    else:
        qkv = blocks.split_linear(x, weights / "in_proj_qkv", widths)
        z = blocks.linear(x, weights / "in_proj_z", heads * size)
    if interleaved:
        strength, decay = _interleaved(x, weights / "in_proj_ba", [heads, heads], key_heads)
    else:
        strength, decay = (blocks.linear(x, weights / f"in_proj_{each}", heads) for each in "ba")
    convolved = blocks.short_conv(qkv, weights / "conv1d", config.count("linear_conv_kernel_dim"))
    q, k, v = (Activate(part, Activation.SILU) for part in convolved)
    rate = blocks.decay_rate(weights, heads)
    # Qwen3.5's GGUF reorders the value heads. Quantised columns of `out_proj` cannot be moved back.
    tiled = config.flag("linear_value_heads_tiled", False)
    key_head_of = tuple(h % key_heads if tiled else h * key_heads // heads for h in range(heads))
    decay_bias = weights.take("dt_bias", heads)
    mixed = DeltaRule(q, k, v, decay, strength, rate, decay_bias, key_size, size, key_head_of)

    normed = blocks.RmsNorm.of(config)(mixed, weights / "norm", size)
    return blocks.linear(normed * Activate(z, gate), weights / "out_proj", x.width)


def _interleaved(x: Op, weights: Weights, widths: list[int], key_heads: int) -> list[Op]:
    """Projections in one matrix, where each key head has its share of them all in turn."""
    fused = weights.take("weight", sum(widths), x.width)
    rows = np.arange(sum(widths)).reshape(key_heads, -1)
    parts = pairwise([0, *accumulate(width // key_heads for width in widths)])
    return [Linear(x, fused.take(rows[:, start:stop].ravel())) for start, stop in parts]


_GGUF_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GGUF_LAYER = (gguf.ATTENTION | gguf.MLP | qwen2_moe.GGUF_MLP) | {
    "post_attention_norm": "post_attention_layernorm",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's name.
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


def from_gguf(
    file: Gguf,
    keys: Mapping[str, str] = {},
    layer: Mapping[str, str] = {},
    ends: Mapping[str, str] = {},
) -> gguf.Restored:
    """A family that is built on this one passes its further keys and names."""
    own = file.hyperparameters
    config = gguf.decoder_config(file, "qwen3_next", {**_GGUF_KEYS, **keys})
    size = own.count("ssm.inner_size") // own.count("ssm.time_step_rank")
    config = config.updated(linear_value_head_dim=size)
    if flags := gguf.per_layer(own, "attention.recurrent_layers"):
        config = config.updated(layer_types=[_LAYER_TYPES[not recurrent] for recurrent in flags])
    elif 0 in gguf.per_layer(own, "attention.head_count_kv"):  # As Ollama marks them.
        config = gguf.hybrid(file, config, _LAYER_TYPES)
    return config, gguf.edit(
        gguf.decoder_tensors(file, config, {**_GGUF_LAYER, **layer}, ollama.BUNDLED, ends),
        {
            **qwen2_moe.GGUF_EDITS,
            "*.A_log": gguf.log_rate,
            "*.conv1d.weight": gguf.depthwise,
            "*.linear_attn.norm.weight": lambda weight: weight,  # This one is not an offset.
            "*norm.weight": gguf.minus_one,
        },
    )
