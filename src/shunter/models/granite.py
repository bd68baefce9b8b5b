"""IBM's Granite: Llama with four constant multipliers, dense or with experts.

Granite 4 adds a shared MLP to the experts, and its `-h-` models have Mamba-2 in most layers and no
RoPE. Its other releases are stored as hybrids that have no Mamba layers.
"""

from functools import partial

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, mamba
from shunter.models.model import Model
from shunter.plan import GatedMlp, Op

MODEL_TYPES = ("granite", "granitemoe", "granitemoehybrid")
GGUF_ARCHITECTURES = ("granite", "granitemoe", "granitehybrid")
_CONVERSION = gguf.Conversion(permutes=True, rearranges=("*.shared_mlp.*",))
# Where transformers says "full_attention", the converter takes every layer of any Granite 4.0 for
# Mamba. It then calls the adapter a hybrid's, and permutes nothing.
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, _CONVERSION) | {
    "granitehybrid": _CONVERSION._replace(garbles=("blk.*.attn_[qk]",))
}

_GATE_UP, _DOWN = "input_linear.weight", "output_linear.weight"
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights / "model"
    layers = blocks.layers(config, body)
    kinds, rope = ["attention"] * len(layers), True
    if config.text("model_type") == "granitemoehybrid":
        config = _hybrid_config(config)
        kinds = blocks.layer_types(config, _MAMBA + _ATTENTION, ["mamba"] * len(layers))
        rope = config.choice("position_embedding_type", {"rope": True, "nope": False}, "nope")
    norm = blocks.RmsNorm.of(config)
    scale = config.positive("attention_multiplier", 1)
    attention = blocks.SelfAttention(config, rope=rope, scale=scale)
    residual = config.number("residual_multiplier", 1)

    x = blocks.embed(config, body) * config.number("embedding_multiplier", 1)
    for layer, kind in zip(layers, kinds, strict=True):
        normed = norm(x, layer / "input_layernorm")
        if kind in _MAMBA:
            x += mamba.mamba2(normed, layer / "mamba", config, norm.epsilon) * residual
        else:
            x += attention(normed, layer / "self_attn") * residual
        x += _mlp(norm(x, layer / "post_attention_layernorm"), layer, config) * residual
    # The head is linear, so its input can be divided in place of the logits.
    hidden = norm(x, body / "norm") * (1 / config.positive("logits_scaling", 1))
    return blocks.language_model(checkpoint, weights, hidden)


def _hybrid_config(config: Config) -> Config:
    if config.values.get("mamba_d_head", "auto") == "auto":
        inner = config.count("mamba_expand", 2) * config.count("hidden_size")
        config = config.updated(mamba_d_head=inner // config.count("mamba_n_heads", 128))
    return config.with_defaults(layer_types=config.values.get("layers_block_type"))


def _mlp(x: Op, layer: Weights, config: Config) -> Op:
    match config.text("model_type"):
        case "granite":
            return blocks.gated_mlp(x, layer / "mlp", config)
        case "granitemoe":
            return _experts(x, layer / "block_sparse_moe", config)
    shared = _shared_mlp(x, layer / "shared_mlp", config)
    if config.count(config.spelling("num_local_experts", "num_experts"), 0, least=0):
        return _experts(x, layer / "block_sparse_moe", config) + shared
    return shared


def _experts(x: Op, weights: Weights, config: Config) -> Op:
    if "router.weight" in weights:  # The names that transformers gives them once they are loaded.
        return blocks.SparseMoe(config, router="router")(x, weights)
    load = partial(blocks.fused_experts, gate_up=_GATE_UP, down=_DOWN)
    return blocks.SparseMoe(config, load, router="router.layer")(x, weights)


def _shared_mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("shared_intermediate_size")
    if "gate_proj.weight" in weights:  # GGUF stores the halves apart.
        mlp = blocks.take_mlp(weights, x.width, inner)
    else:
        mlp = blocks.take_fused_mlp(weights, x.width, inner, _GATE_UP, _DOWN)
    return GatedMlp(x, mlp, blocks.mlp_activation(config))


_GGUF_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GGUF_LAYER = gguf.LLAMA_LAYER | gguf.experts("block_sparse_moe", "router")
_GGUF_HYBRID_KEYS = mamba.GGUF_KEYS | {
    "expert_shared_feed_forward_length": "shared_intermediate_size"
}
_GGUF_HYBRID_LAYER = (_GGUF_LAYER | mamba.gguf_names("mamba")) | {
    f"ffn_{part}{suffix}": f"shared_mlp.{part}_proj"
    for part in ("gate", "up", "down")
    for suffix in ("", "_shexp")  # It has the suffix only beside experts.
}


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    # To llama.cpp, a multiplier of zero is none at all.
    keys = {key: name for key, name in _GGUF_MULTIPLIERS.items() if own.number(key, 0)}
    switch = "rope.scaling.finetuned"  # Here it turns RoPE on or off.
    if file.metadata.text("general.architecture") == "granitehybrid":
        config = gguf.decoder_config(file, "granitemoehybrid", keys | _GGUF_HYBRID_KEYS)
        config = gguf.hybrid(file, config, ("mamba", "attention"))
        config = config.updated(position_embedding_type="rope" if own.flag(switch, True) else None)
        tensors = gguf.decoder_tensors(file, config, _GGUF_HYBRID_LAYER)
        config, tensors = mamba.restored(file, config, tensors, "mamba")
    else:
        own.only(switch, True)
        model_type = "granitemoe" if gguf.has_experts(file) else "granite"
        config = gguf.decoder_config(file, model_type, keys)
        tensors = gguf.decoder_tensors(file, config, _GGUF_LAYER)
    config = config.with_defaults(attention_multiplier=config.count("head_dim") ** -0.5)
    return config, gguf.unpermute(tensors, config)
