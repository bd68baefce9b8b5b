"""SmolLM3: Llama with layers that have no RoPE."""

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.model import Model

MODEL_TYPES = ("smollm3",)
GGUF_ARCHITECTURES = ("smollm3",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion(permutes=True))


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(rope_theta=2e6, max_position_embeddings=32_768)
    body = weights / "model"
    config.only("use_sliding_window", False)
    norm, layers = blocks.RmsNorm.of(config), blocks.layers(config, body)
    config.only("layer_types", ["full_attention"] * len(layers))
    with_rope, without = blocks.SelfAttention(config), blocks.SelfAttention(config, rope=False)
    interval = config.count("no_rope_layer_interval", 4)
    usual = [(index + 1) % interval for index in range(len(layers))]
    has_rope = config.list_of(int, "no_rope_layers", usual)  # Despite its name.
    if len(has_rope) < len(layers):
        raise config.error(
            "no_rope_layers", f"has {len(has_rope)} entries for {len(layers)} layers"
        )

    x = blocks.embed(config, body)
    for layer, rope in zip(layers, has_rope, strict=False):
        attention = with_rope if rope else without
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn")
        x += blocks.gated_mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"), config, tied=True)


def from_gguf(file: Gguf) -> gguf.Restored:
    """A file does not say which layers have no RoPE. As in llama.cpp, every fourth has none."""
    config = gguf.decoder_config(file, "smollm3")
    return config, gguf.unpermute(gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER), config)
