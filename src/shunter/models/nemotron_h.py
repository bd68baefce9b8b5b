"""NVIDIA's Nemotron-H, Nemotron Nano 2 and Nemotron 3.

Each layer is just one of Mamba-2, attention without positions, an MLP and experts. No MLP is gated.
"""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, mamba, moe
from shunter.models.model import Model
from shunter.plan import Activate, Activation, Experts, Mlp, Op

MODEL_TYPES = ("nemotron_h",)
GGUF_ARCHITECTURES = ("nemotron_h", "nemotron_h_moe")

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_LAYER_TYPES = (*_LETTERS.values(), "linear_attention", "full_attention")


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip("mtp.*")  # Layers for multi-token prediction.
    kinds = _layer_types(checkpoint.config)
    config = checkpoint.config.updated(num_hidden_layers=len(kinds))
    config = config.with_defaults(head_dim=128, max_position_embeddings=4096)
    config.only("mlp_hidden_act", "relu2")
    config.only("sliding_window")
    body = weights / ("model" if "model.embeddings.weight" in weights else "backbone")
    norm = blocks.RmsNorm(config.positive("layer_norm_epsilon", 1e-5))
    attention = blocks.SelfAttention(config, rope=False)

    x = blocks.embed(config, body, "embeddings")
    for layer, kind in zip(blocks.layers(config, body), kinds, strict=True):
        normed, mixer = norm(x, layer / "norm"), layer / "mixer"
        match kind:
            case "mamba" | "linear_attention":
                x += mamba.mamba2(normed, mixer, config, norm.epsilon)
            case "attention" | "full_attention":
                x += attention(normed, mixer)
            case "mlp":
                x += _mlp(normed, mixer, config, "intermediate_size")
            case "moe":
                x += _sparse_mlp(normed, mixer, config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm_f"), config)


def _layer_types(config: Config) -> list[str]:
    key = config.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        kinds = [_LETTERS.get(letter, letter) for letter in config.text(key)]
    else:
        kinds = config.list_of(str, key)
    if unknown := set(kinds) - set(_LAYER_TYPES):
        raise config.error(key, f"holds {min(unknown)!r}, which is not supported")
    return kinds


def _mlp(x: Op, weights: Weights, config: Config, width_key: str) -> Op:
    biased = config.flag("mlp_bias", False)
    up = blocks.linear(x, weights / "up_proj", config.count(width_key), biased)
    return blocks.linear(Activate(up, Activation.RELU2), weights / "down_proj", x.width, biased)


def _sparse_mlp(x: Op, weights: Weights, config: Config) -> Op:
    bias = "gate.e_score_correction_bias"
    route = moe.sigmoid_route(x, weights, config, bias, epsilon=1e-20, grouped=True)
    scale = config.positive("routed_scaling_factor", 1)

    def routed(x: Op) -> Op:
        experts = _take_experts(weights / "experts", config, x.width)
        return Experts(x, route, experts, Activation.RELU2) * scale

    if "moe_latent_size" in config:  # The experts are narrower than the model.
        width, biased = config.count("moe_latent_size"), config.flag("mlp_bias", False)
        latent = blocks.linear(x, weights / "fc1_latent_proj", width, biased)
        mixed = blocks.linear(routed(latent), weights / "fc2_latent_proj", x.width, biased)
    else:
        mixed = routed(x)
    shared = _mlp(x, weights / "shared_experts", config, "moe_shared_expert_intermediate_size")
    return mixed + shared


def _take_experts(weights: Weights, config: Config, outer: int) -> tuple[Mlp, ...]:
    count, inner = moe.expert_count(config), config.count("moe_intermediate_size")
    shapes = {"up_proj": (inner, outer), "down_proj": (outer, inner)}
    if "up_proj" in weights:  # Stacked, by transformers or in GGUF.
        up, down = (weights.take(name, count, *shapes[name]) for name in shapes)
        return tuple(Mlp(None, up[e], down[e]) for e in range(count))
    pairs = ([weights.take(f"{e}.{n}.weight", *shapes[n]) for n in shapes] for e in range(count))
    return tuple(Mlp(None, up, down) for up, down in pairs)


_GGUF_KEYS = mamba.GGUF_KEYS | {
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "moe_latent_size": "moe_latent_size",
}
_GGUF_LAYER = mamba.gguf_names("mixer") | {
    "attn_norm": "norm",
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_exps.weight": f"mixer.experts.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_GGUF_ENDS = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    epsilon = own.spelling("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    config = gguf.decoder_config(file, "nemotron_h", _GGUF_KEYS | {epsilon: "layer_norm_epsilon"})
    config = gguf.hybrid(file, config, ("mamba", "attention")).with_defaults(norm_topk_prob=False)
    # A layer with a width for its MLP is that and nothing else.
    kinds, mlp = config.list_of(str, "layer_types"), "moe" if gguf.has_experts(file) else "mlp"
    widths = gguf.per_layer(own, "feed_forward_length") or [0] * len(kinds)
    config = config.updated(
        layer_types=[mlp if width else kind for kind, width in zip(kinds, widths, strict=True)],
        intermediate_size=max(widths),
        mlp_bias=any(".ffn_" in name and name.endswith(".bias") for name in file.tensors),
    )
    # The converter permutes the heads of q and k alike, which changes nothing without RoPE.
    tensors = gguf.decoder_tensors(file, config, _GGUF_LAYER, ends=_GGUF_ENDS)
    return mamba.restored(file, config, tensors, "mixer")
