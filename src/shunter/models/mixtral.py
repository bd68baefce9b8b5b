"""Mixtral: Mistral with experts in place of each MLP."""

from functools import partial

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.model import Model

MODEL_TYPES = ("mixtral",)


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    body = weights / "model"
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config)
    moe = blocks.SparseMoe(config, partial(blocks.separate_experts, names=("w1", "w3", "w2")))

    x = blocks.embed(config, body)
    window = blocks.sliding_window(config)
    for layer in blocks.layers(config, body):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn", window)
        x += moe(norm(x, layer / "post_attention_layernorm"), layer / "block_sparse_moe")
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"))


def from_gguf(file: Gguf) -> gguf.Restored:
    """Its files have the architecture `llama`, so that family calls this."""
    config = gguf.decoder_config(file, "mixtral")
    layer = gguf.LLAMA_LAYER | gguf.experts("block_sparse_moe")
    # Early files have a tensor for each expert.
    layer |= {
        f"ffn_{part}.{expert}": f"block_sparse_moe.experts.{expert}.{name}"
        for expert in range(min(config.count("num_experts"), len(file.tensors)))
        for part, name in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
    }
    return config, gguf.unpermute(gguf.decoder_tensors(file, config, layer), config)
