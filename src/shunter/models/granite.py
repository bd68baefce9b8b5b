"""IBM's Granite, dense or with experts: Llama with four constant multipliers."""

from functools import partial

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.model import Model

MODEL_TYPES = ("granite", "granitemoe")
GGUF_ARCHITECTURES = ("granite", "granitemoe")

_GGUF_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights / "model"
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, scale=config.positive("attention_multiplier", 1))
    load = partial(blocks.fused_experts, gate_up="input_linear.weight", down="output_linear.weight")
    mlp, mlp_name = (
        (blocks.SparseMoe(config, load, router="router.layer"), "block_sparse_moe")
        if config.text("model_type") == "granitemoe"
        else (partial(blocks.gated_mlp, config=config), "mlp")
    )
    residual = config.number("residual_multiplier", 1)

    x = blocks.embed(config, body) * config.number("embedding_multiplier", 1)
    for layer in blocks.layers(config, body):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn") * residual
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / mlp_name) * residual
    # The head is linear, so its input can be divided in place of the logits.
    hidden = norm(x, body / "norm") * (1 / config.positive("logits_scaling", 1))
    return blocks.language_model(checkpoint, weights, hidden)


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    own.only("rope.scaling.finetuned", True)  # Here it is the switch for RoPE.
    # To llama.cpp, a multiplier of zero is none at all.
    keys = {key: name for key, name in _GGUF_MULTIPLIERS.items() if own.number(key, 0)}
    config = gguf.decoder_config(file, "granitemoe" if gguf.has_experts(file) else "granite", keys)
    config = config.with_defaults(attention_multiplier=config.count("head_dim") ** -0.5)
    layer = gguf.LLAMA_LAYER | gguf.experts("block_sparse_moe", "router.layer")
    return config, gguf.unpermute(gguf.decoder_tensors(file, config, layer), config)
