"""Ling 3: Kimi's delta attention among layers of gated latent attention, with DeepSeek's experts.

That delta rule has a decay for each column of the keys, where Qwen3-Next's has one for each head.
"""

from dataclasses import replace

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, deepseek
from shunter.models.blocks import gguf, latent, moe, rope
from shunter.models.model import Model
from shunter.plan import Activate, Activation, DeltaRule, Linear, Op, Tensor

MODEL_TYPES = ("bailing_hybrid",)
GGUF_ARCHITECTURES = ("bailingmoe3",)

_LAYER_TYPES = ("linear_attention", "full_attention")
_LIMITS = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
_DEFAULTS = {
    "first_k_dense_replace": 2,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "rope_theta": 6e6,
}
_SAVED_AS = {
    "head_dim": "linear_head_dim",
    "max_position_embeddings": "model_max_length",
    "n_group": "num_expert_group",
    "n_shared_experts": "num_shared_experts",
    "norm_topk_prob": "moe_renormalize",
    "num_experts_per_tok": "num_experts_per_token",
}
"""Other names for some settings, which win, as transformers saves them."""
_FIXED = {
    **dict.fromkeys(("kda_safe_gate", "linear_silu", "no_kda_lora"), True),
    **dict.fromkeys(("scale_router_input", "up_proj_norm", "use_bias", "use_kda_lora"), False),
    **dict.fromkeys(("use_mla_nope", "use_nGPT", "use_qkv_bias", "value_norm"), False),
    "gated_attention_proj_granularity_type": "head_wise",
    "hidden_act": "silu",
    "moe_router_enable_expert_bias": True,
    "score_function": "sigmoid",
    "scoring_func": "sigmoid",
}
"""Switches of the authors' code, and the one position of each that is built."""


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = _settings(checkpoint.config), weights / "model"
    deepseek.skip_prediction_layers(config, weights)
    norm = blocks.RmsNorm.of(config)
    attention = latent.LatentAttention(config, always_interleaved=True)
    layers, group = blocks.layers(config, body), config.count("layer_group_size", 6)
    usual = [_LAYER_TYPES[(index + 1) % group == 0] for index in range(len(layers))]
    kinds, sparse = blocks.layer_types(config, _LAYER_TYPES, usual), deepseek.sparse_layers(config)
    routed_limits, shared_limits = (_limits(config, key, len(layers)) for key in _LIMITS)

    x = blocks.embed(config, body, "word_embeddings")
    for index, layer in enumerate(layers):
        normed, mixer = norm(x, layer / "input_layernorm"), layer / "attention"
        if kinds[index] == "full_attention":
            gate = _gate(normed, mixer, attention.heads)
            x += attention(normed, mixer, _output_name(mixer, "dense"), gate)
        else:
            x += _delta_attention(normed, mixer, config)
        normed, mlp = norm(x, layer / "post_attention_layernorm"), layer / "mlp"
        if sparse[index]:
            route = moe.sigmoid_route(normed, mlp, config, "gate.expert_bias", 1e-20, grouped=True)
            limits = routed_limits[index], shared_limits[index]
            x += deepseek.sparse_mlp(normed, mlp, config, route, *limits)
        else:
            x += blocks.gated_mlp(normed, mlp, config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"), config)


def _settings(config: Config) -> Config:
    if any(name.startswith("BailingMoeV2") for name in config.list_of(str, "architectures", [])):
        raise config.error("architectures", "is that of Ling 2; Shunter supports only Ling 3")
    for key, value in _FIXED.items():
        config.only(key, value)
    saved = {key: config.values[name] for key, name in _SAVED_AS.items() if name in config}
    config = config.updated(**saved).with_defaults(**_DEFAULTS)
    config.only("moe_shared_expert_intermediate_size", config.count("moe_intermediate_size"))
    # The factor is the share of `head_dim` that `qk_rope_head_dim` is. All of that is rotated.
    share = config.count("qk_rope_head_dim") / config.count("head_dim")
    rope.rope_settings(config).only("partial_rotary_factor", 1, share)
    whole = {"partial_rotary_factor": 1}
    sections = [key for key in ("rope_scaling", "rope_parameters") if config.section(key).values]
    return config.updated(**whole, **{key: config.values[key] | whole for key in sections})


def _limits(config: Config, key: str, layers: int) -> list[float]:
    """The converter adds entries for the layers of multi-token prediction."""
    limits = config.values[key] if key in config else [0] * layers
    if type(limits) is not list or len(limits) < layers:
        raise config.error(key, f"must have a limit for each of {layers} layers")
    each = [config.updated(**{key: limit or None}) for limit in limits[:layers]]
    return [one.positive(key, 0) for one in each]


def _gate(x: Op, weights: Weights, width: int) -> Op:
    return Activate(blocks.linear(x, weights / "g_proj", width), Activation.SIGMOID)


def _output_name(weights: Weights, published: str) -> str:
    """GGUF and transformers each have one name for the last projection of both kinds of layer."""
    return next((name for name in ("o_proj", "dense") if f"{name}.weight" in weights), published)


def _delta_attention(x: Op, weights: Weights, config: Config) -> Op:
    heads, size = config.count("num_attention_heads"), config.count("head_dim")
    width, length = heads * size, config.count("short_conv_kernel_size", 4)
    if (floor := config.number("kda_lower_bound", -5)) >= 0:
        raise config.error("kda_lower_bound", "must be negative")

    def convolved(name: str) -> Op:
        projected = blocks.linear(x, weights / f"{name}_proj", width)
        (mixed,) = blocks.short_conv([projected], weights / f"{name}_conv1d", length)
        return Activate(mixed, Activation.SILU)

    q, k, v = map(convolved, "qkv")
    rate = Tensor.of(-blocks.decay_rate(weights, heads).floats().repeat(size))
    bias = weights.take("dt_bias", width)
    forget = Linear(x, weights.take("f_proj.weight", width, x.width), bias)
    decay = Activate(forget * rate, Activation.SIGMOID) * floor
    strength = blocks.linear(x, weights / "b_proj", heads)
    mixed = DeltaRule(q, k, v, decay, strength, None, None, size, size, tuple(range(heads)))

    gated = blocks.RmsNorm.of(config)(mixed, weights / "o_norm", size) * _gate(x, weights, width)
    return blocks.linear(gated, weights / _output_name(weights, "o_proj"), x.width)


_GGUF_KEYS = deepseek.GGUF_KEYS | {
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "kda.gate_lower_bound": "kda_lower_bound",
    "kda.safe_gate": "kda_safe_gate",
    "ssm.conv_kernel": "short_conv_kernel_size",
    "swiglu_clamp_exp": _LIMITS[0],
    "swiglu_clamp_shexp": _LIMITS[1],
}
_GGUF_LAYER = {
    **{key: name.replace("self_attn.", "attention.") for key, name in deepseek.GGUF_LAYER.items()},
    **{f"attn_{part}": f"attention.{part}_proj" for part in "kv"},
    **{f"ssm_conv1d_{part}": f"attention.{part}_conv1d" for part in "qkv"},
    "attn_gate": "attention.g_proj",
    **{f"ssm_{part}{end}": f"attention.{part}_proj" for part in "fg" for end in ("_a", "")},
    "ssm_beta": "attention.b_proj",
    "ssm_a": "attention.A_log",
    "ssm_dt.bias": "attention.dt_bias",
    "ssm_norm": "attention.o_norm",
    "exp_probs_b.bias": "mlp.gate.expert_bias",
}
_FLASH = 42, 2560
"""The layers and the width of Ling-3.0-flash, whose activations run away without their limits."""


def from_gguf(file: Gguf) -> gguf.Restored:
    file = _without_absent_prediction(file)
    own = file.hyperparameters
    own.only("expert_gating_func", deepseek.GGUF_SIGMOID)
    own.only("rope.dimension_sections")  # Of the models that read images.
    config = gguf.decoder_config(file, "bailing_hybrid", _GGUF_KEYS)
    size = config.count("num_hidden_layers"), config.count("hidden_size")
    if size == _FLASH and _LIMITS[0] not in config:
        remedy = "use a file that a current llama.cpp converted, or the original model"
        raise config.error(_LIMITS[0], f"is missing, as in the first files of this model: {remedy}")
    config = gguf.hybrid(file, config, _LAYER_TYPES)
    config = latent.restored(file, config).updated(head_dim=own.count("kda.head_dim"))
    config = config.with_defaults(n_group=1, norm_topk_prob=False, routed_scaling_factor=1.0)
    ends = {"token_embd": "model.word_embeddings"}
    return config, gguf.edit(
        gguf.decoder_tensors(file, config, _GGUF_LAYER, ends=ends),
        {
            "*.A_log": _log_rate,
            "*_conv1d.weight": lambda taps: taps.reshaped(*taps.shape[-3:]),
        },
    )


def _without_absent_prediction(file: Gguf) -> Gguf:
    """A fork's converter drops the layer for multi-token prediction, and still records it."""
    last = f"blk.{file.hyperparameters.count('block_count') - 1}.attn_norm.weight"
    if last not in file.tensors or any(".nextn." in name for name in file.tensors):
        return file
    return replace(file, metadata=file.metadata.updated(**{"bailingmoe3.nextn_predict_layers": 0}))


def _log_rate(rate: Tensor) -> Tensor:
    """Unlike other families' rates, these are stored as a column, and without their sign."""
    return gguf.log_rate(gguf.computed(np.negative, rate.reshaped(rate.size)))
