"""Liquid AI's LFM2 and LFM2.5, dense or with experts: gated short convolutions, and attention."""

import math
from functools import partial

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, moe
from shunter.models.model import Model
from shunter.plan import Experts, GatedMlp, Op

MODEL_TYPES = ("lfm2", "lfm2_moe")
GGUF_ARCHITECTURES = ("lfm2", "lfm2moe")
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())

_LAYER_TYPES = ("conv", "full_attention")
_ATTENTION_NAMES = {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_MLP_NAMES = ("w1", "w3", "w2")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(rope_theta=1e6, max_position_embeddings=128_000)
    body = weights / "model"
    norm = blocks.RmsNorm(config.positive("norm_eps", 1e-5))
    attention = blocks.SelfAttention(config, head_norm=norm, names=_ATTENTION_NAMES)
    layers = blocks.layers(config, body)
    attending = config.list_of(int, "full_attn_idxs", list(range(len(layers))))
    usual = [_LAYER_TYPES[index in attending] for index in range(len(layers))]
    kinds = blocks.layer_types(config, _LAYER_TYPES, usual)

    x = blocks.embed(config, body)
    for index, layer in enumerate(layers):
        normed = norm(x, layer / "operator_norm")
        if kinds[index] == "conv":
            x += _gated_conv(normed, layer / "conv", config)
        else:
            x += attention(normed, layer / "self_attn")
        x += _mlp(norm(x, layer / "ffn_norm"), layer / "feed_forward", config, index)
    hidden, tied = norm(x, body / "embedding_norm"), config.flag("tie_embedding", True)
    return blocks.language_model(checkpoint, weights, hidden, config, tied=tied)


def _gated_conv(x: Op, weights: Weights, config: Config) -> Op:
    width, length = x.width, config.count("conv_L_cache", 3)
    biased = config.flag("conv_bias", False)
    b, c, values = blocks.split_linear(x, weights / "in_proj", [width] * 3, biased)
    (mixed,) = blocks.short_conv([b * values], weights / "conv", length, biased)
    return blocks.linear(c * mixed, weights / "out_proj", width, biased)


def _mlp(x: Op, weights: Weights, config: Config, index: int) -> Op:
    if config.text("model_type") == "lfm2":
        inner = _dense_width(config)
    elif index < config.count("num_dense_layers", 2, least=0):
        inner = config.count("intermediate_size")
    else:
        return _sparse_mlp(x, weights, config)
    return GatedMlp(x, blocks.take_mlp(weights, x.width, inner, _MLP_NAMES))


def _dense_width(config: Config) -> int:
    """The config gives that of an ungated MLP with about as many parameters."""
    width = config.count(config.spelling("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = int(config.positive("block_ffn_dim_multiplier", 1) * (2 * width // 3))
    multiple = config.count("block_multiple_of", 256)
    return math.ceil(width / multiple) * multiple


def _sparse_mlp(x: Op, weights: Weights, config: Config) -> Op:
    bias = "expert_bias" if config.flag("use_expert_bias", True) else None
    route = moe.sigmoid_route(x, weights, config, bias, epsilon=1e-6)
    count, inner = moe.expert_count(config), config.count("moe_intermediate_size")
    loader = partial(moe.usual_experts, names=_MLP_NAMES)
    experts = moe.take_experts(weights, count, x.width, inner, loader)
    return Experts(x, route, tuple(experts)) * config.positive("routed_scaling_factor", 1)


_GGUF_KEYS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
    "expert_gating_func": "expert_gating_func",  # Unmapped, it could only be softmax.
}
_GGUF_LAYER = (gguf.ATTENTION | gguf.experts("feed_forward")) | {
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    own.only("attention.sliding_window", 0)
    own.only("expert_gating_func", 2)  # Sigmoid.
    config = gguf.decoder_config(file, "lfm2_moe" if gguf.has_experts(file) else "lfm2", _GGUF_KEYS)
    config = gguf.hybrid(file, config, _LAYER_TYPES).updated(
        block_auto_adjust_ff_dim=False,
        conv_bias=any(name.endswith("shortconv.conv.bias") for name in file.tensors),
        use_expert_bias=any(name.endswith("exp_probs_b.bias") for name in file.tensors),
    )
    ends = {"token_embd_norm": "model.embedding_norm"}
    tensors = gguf.decoder_tensors(file, config, _GGUF_LAYER, ends=ends)
    return config, gguf.edit(tensors, {"*.conv.conv.weight": gguf.depthwise})
