"""IBM's Granite, dense or with experts: Llama with four constant multipliers.

Granite 4.0's dense releases are stored as hybrids that have no Mamba layers and no experts.
"""

from collections.abc import Callable
from functools import partial

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.model import Model
from shunter.plan import GatedMlp, Mlp, Op

MODEL_TYPES = ("granite", "granitemoe", "granitemoehybrid")
GGUF_ARCHITECTURES = ("granite", "granitemoe", "granitehybrid")

_GATE_UP, _DOWN = "input_linear.weight", "output_linear.weight"
_MAMBA = (
    "gives this model Mamba layers, which Shunter does not support: "
    "use a Granite without -h- in its name, such as granite-4.0-micro"
)
_GGUF_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights / "model"
    mlp, mlp_name = _mlp(config)
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, scale=config.positive("attention_multiplier", 1))
    residual = config.number("residual_multiplier", 1)

    x = blocks.embed(config, body) * config.number("embedding_multiplier", 1)
    for layer in blocks.layers(config, body):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn") * residual
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / mlp_name) * residual
    # The head is linear, so its input can be divided in place of the logits.
    hidden = norm(x, body / "norm") * (1 / config.positive("logits_scaling", 1))
    return blocks.language_model(checkpoint, weights, hidden)


def _mlp(config: Config) -> tuple[Callable[[Op, Weights], Op], str]:
    """What follows attention in each layer, and its name there."""
    match config.text("model_type"):
        case "granitemoe":
            load = partial(blocks.fused_experts, gate_up=_GATE_UP, down=_DOWN)
            return blocks.SparseMoe(config, load, router="router.layer"), "block_sparse_moe"
        case "granitemoehybrid":
            _require_dense(config)
            return partial(_shared_mlp, config=config), "shared_mlp"
    return partial(blocks.gated_mlp, config=config), "mlp"


def _require_dense(config: Config) -> None:
    kinds = config.list_of(str, config.spelling("layer_types", "layers_block_type"), ["mamba"])
    if not set(kinds) <= {"attention", "full_attention"}:
        raise config.error("layer_types", _MAMBA)
    config.only("num_local_experts", 0)
    config.choice("position_embedding_type", {"rope": None})  # Absent, it means no RoPE.


def _shared_mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("shared_intermediate_size")
    both, down = weights.take(_GATE_UP, 2 * inner, x.width), weights.take(_DOWN, x.width, inner)
    mlp = Mlp(both.rows(0, inner), both.rows(inner, 2 * inner), down)
    return GatedMlp(x, mlp, blocks.mlp_activation(config))


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    if 0 in gguf.per_layer(own, "attention.head_count_kv"):
        raise own.error("attention.head_count_kv", _MAMBA)
    own.only("rope.scaling.finetuned", True)  # Here it is the switch for RoPE.
    # To llama.cpp, a multiplier of zero is none at all.
    keys = {key: name for key, name in _GGUF_MULTIPLIERS.items() if own.number(key, 0)}
    config = gguf.decoder_config(file, "granitemoe" if gguf.has_experts(file) else "granite", keys)
    config = config.with_defaults(attention_multiplier=config.count("head_dim") ** -0.5)
    layer = gguf.LLAMA_LAYER | gguf.experts("block_sparse_moe", "router.layer")
    return config, gguf.unpermute(gguf.decoder_tensors(file, config, layer), config)
