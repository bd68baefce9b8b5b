"""DeepSeek V2 and V3, and GLM-4.7-Flash, which is V3 with other defaults.

Attention is latent. After a few dense layers, each has routed experts beside shared ones. V2 routes
by a softmax and V3 by sigmoids, and both may first choose among groups of experts.
"""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, latent, moe
from shunter.models.blocks.decoder import MAX_LAYERS, layer_count
from shunter.models.model import Model
from shunter.plan import Experts, GatedMlp, LearnedRoute, Op, Route

_DEFAULTS: dict[str, dict[str, object]] = {
    "deepseek_v2": {"n_shared_experts": 2, "num_nextn_predict_layers": 0},
    "deepseek_v3": {
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": {
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
    },
}

MODEL_TYPES = tuple(_DEFAULTS)
GGUF_ARCHITECTURES = ("deepseek2",)


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights / "model"
    config = config.with_defaults(**config.choice("model_type", _DEFAULTS))
    skip_prediction_layers(config, weights)
    norm = blocks.RmsNorm.of(config)
    v2 = config.text("model_type") == "deepseek_v2"
    attention = latent.LatentAttention(config, always_interleaved=v2)
    route = _softmax_route if v2 else _sigmoid_route

    x = blocks.embed(config, body)
    for layer, sparse in zip(blocks.layers(config, body), sparse_layers(config), strict=True):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn")
        normed, mlp = norm(x, layer / "post_attention_layernorm"), layer / "mlp"
        if sparse:
            x += sparse_mlp(normed, mlp, config, route(normed, mlp, config))
        else:
            x += blocks.gated_mlp(normed, mlp, config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"), config)


def skip_prediction_layers(config: Config, weights: Weights) -> None:
    """Those for multi-token prediction are numbered on from the model's own."""
    key = config.spelling("num_nextn_predict_layers", "num_mtp_layers")
    first, count = layer_count(config), config.count(key, 1, least=0, most=MAX_LAYERS)
    weights.skip("mtp.*", *(f"model.layers.{first + index}.*" for index in range(count)))


def sparse_layers(config: Config) -> list[bool]:
    config.only("moe_layer_freq", 1)
    dense, count = config.count("first_k_dense_replace", 0, least=0), layer_count(config)
    usual = ["dense" if index < dense else "sparse" for index in range(count)]
    kinds = config.list_of(str, "mlp_layer_types", usual)
    if len(kinds) != count or set(kinds) - {"dense", "sparse"}:
        raise config.error("mlp_layer_types", f"must be dense or sparse for each of {count} layers")
    return [kind == "sparse" for kind in kinds]


def sparse_mlp(
    x: Op, weights: Weights, config: Config, route: Route, limit: float = 0, shared_limit: float = 0
) -> Op:
    count, inner = moe.expert_count(config), config.count("moe_intermediate_size")
    activation = blocks.mlp_activation(config)
    experts = tuple(moe.take_experts(weights, count, x.width, inner))
    scale = config.positive("routed_scaling_factor", 1)
    mixed = Experts(x, route, experts, activation, limit) * scale
    if shared := config.count("n_shared_experts", 1, least=0):
        bias = config.flag("mlp_bias", False)
        mlp = blocks.take_mlp(weights / "shared_experts", x.width, shared * inner, bias=bias)
        mixed += GatedMlp(x, mlp, activation, shared_limit)
    return mixed


def _sigmoid_route(x: Op, weights: Weights, config: Config) -> LearnedRoute:
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    # As in transformers, a null is false.
    config = config.with_defaults(norm_topk_prob="norm_topk_prob" not in config.values)
    bias = "gate.e_score_correction_bias"
    return moe.sigmoid_route(x, weights, config, bias, epsilon=1e-20, grouped=True)


def _softmax_route(x: Op, weights: Weights, config: Config) -> LearnedRoute:
    config.only("scoring_func", "softmax")
    config.only("norm_topk_prob", False)  # transformers and the authors' code disagree on it.
    methods = {"greedy": False, "group_limited_greedy": True}
    grouped = config.choice("topk_method", methods, "greedy")
    top_k, groups, top_groups = moe.grouping(config, grouped)
    logits = blocks.linear(x, weights / "gate", moe.expert_count(config))
    return LearnedRoute(top_k, logits, renormalise=False, groups=groups, top_groups=top_groups)


GGUF_KEYS = latent.GGUF_KEYS | {
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_gating_func": "expert_gating_func",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}
GGUF_LAYER = {
    **latent.GGUF_NAMES,
    **gguf.MLP,
    **gguf.experts(),
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2
_UNRECORDED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
"""V2's and V3's `n_group` and `topk_group`, by layers and experts. Older files leave them out."""
_UNRECORDED_YARN = {(61, 384): {"beta_fast": 1.0}}
"""Kimi K2's, likewise. K2.5 has the usual value, and came after the converter recorded it."""


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    own.only("attention.temperature_scale", 0.0)  # Mistral Large 3 shares the architecture.
    own.only("expert_gating_func", GGUF_SOFTMAX, GGUF_SIGMOID)
    # GLM's config does not name its gating, so neither does its file. Only sigmoids have a bias.
    biased = any(".exp_probs_b." in name for name in file.tensors)
    usual = GGUF_SIGMOID if biased else GGUF_SOFTMAX
    sigmoid = own.count("expert_gating_func", usual) == GGUF_SIGMOID
    config = gguf.decoder_config(file, "deepseek_v3" if sigmoid else "deepseek_v2", GGUF_KEYS)
    size = layer_count(config), config.count("num_experts", 0)
    groups, top_groups = _UNRECORDED_GROUPS.get(size, (1, 1))
    rope = _UNRECORDED_YARN.get(size, {}) | config.values["rope_parameters"]
    config = latent.restored(file, config.updated(rope_parameters=rope)).with_defaults(
        first_k_dense_replace=0,
        n_group=groups,
        topk_group=top_groups,
        topk_method="noaux_tc" if sigmoid else "group_limited_greedy",
        norm_topk_prob=False,
        routed_scaling_factor=1.0,
    )
    return config, gguf.decoder_tensors(file, config, GGUF_LAYER)
