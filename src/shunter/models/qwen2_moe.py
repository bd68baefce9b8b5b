"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts beside a shared one that has a gate."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.model import Model
from shunter.plan import Activate, Activation, GatedMlp, Op

MODEL_TYPES = ("qwen2_moe",)
GGUF_ARCHITECTURES = ("qwen2moe",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(max_position_embeddings=32_768)
    body = weights / "model"
    config.only("use_sliding_window", False)
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, input_bias=config.flag("qkv_bias", True))

    x = blocks.embed(config, body)
    for index, layer in enumerate(blocks.layers(config, body)):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn")
        mlp = sparse_mlp if is_sparse(config, index) else blocks.gated_mlp
        x += mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"), config)


def is_sparse(config: Config, layer: int) -> bool:
    dense = layer in config.list_of(int, "mlp_only_layers", [])
    return not dense and (layer + 1) % config.count("decoder_sparse_step", 1) == 0


def sparse_mlp(x: Op, weights: Weights, config: Config) -> Op:
    routed = blocks.SparseMoe(config, renormalise=config.flag("norm_topk_prob", False))(x, weights)
    inner = config.count("shared_expert_intermediate_size")
    mlp = blocks.take_mlp(weights / "shared_expert", x.width, inner)
    shared = GatedMlp(x, mlp, blocks.mlp_activation(config))
    gate = Activate(blocks.linear(x, weights / "shared_expert_gate", 1), Activation.SIGMOID)
    return routed + shared * gate


GGUF_MLP = gguf.experts() | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
GGUF_EDITS: gguf.Edits = {"*.shared_expert_gate.weight": lambda gate: gate.reshaped(1, gate.size)}


def from_gguf(file: Gguf) -> gguf.Restored:
    config = gguf.decoder_config(file, "qwen2_moe", {"norm_top_k_prob": "norm_topk_prob"})
    # The first published files record neither width.
    for key, name in ("moe", "exps"), ("shared_expert", "shexp"):
        if down := file.tensors.get(f"blk.0.ffn_down_{name}.weight"):
            config = config.with_defaults(**{f"{key}_intermediate_size": down.shape[-1]})
    tensors = gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER | GGUF_MLP)
    return config, gguf.edit(tensors, GGUF_EDITS)
