"""Qwen3 with experts in place of some or all of its MLPs."""

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks, qwen2_moe
from shunter.models.blocks import gguf
from shunter.models.model import Model

MODEL_TYPES = ("qwen3_moe",)
GGUF_ARCHITECTURES = ("qwen3moe",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights / "model"
    config.only("use_sliding_window", False)
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, head_norm=norm)
    moe = blocks.SparseMoe(config, renormalise=config.flag("norm_topk_prob", False))

    x = blocks.embed(config, body)
    for index, layer in enumerate(blocks.layers(config, body)):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn")
        normed = norm(x, layer / "post_attention_layernorm")
        if qwen2_moe.is_sparse(config, index):
            x += moe(normed, layer / "mlp")
        else:
            x += blocks.gated_mlp(normed, layer / "mlp", config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"))


def from_gguf(file: Gguf) -> gguf.Restored:
    config = gguf.decoder_config(file, "qwen3_moe", {"norm_top_k_prob": "norm_topk_prob"})
    config = config.with_defaults(norm_topk_prob=True)
    if down := file.tensors.get("blk.0.ffn_down_exps.weight"):  # Ollama does not record the width.
        config = config.with_defaults(moe_intermediate_size=down.shape[-1])
    return config, gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER | gguf.experts())
