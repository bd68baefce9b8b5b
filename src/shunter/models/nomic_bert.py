"""nomic-bert: BERT with RoPE and SwiGLU, and no biases."""

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import encoders, gguf, pooled, towers
from shunter.models.model import Model
from shunter.plan import Angles, Attention, GatedMlp, Op, Rotate

MODEL_TYPES = ("nomic_bert",)
GGUF_ARCHITECTURES = ("nomic-bert",)

_AUTHORS_KEYS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
"""To those of transformers, which came later."""
_ONLY: dict[str, object] = {
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), False),
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    for key, supported in _ONLY.items():
        config.only(key, supported)
    config = config.with_defaults(**config.renamed(_AUTHORS_KEYS).values)
    config = config.with_defaults(rope_theta=1000, max_position_embeddings=2048)
    size = towers.head_size(config, "num_attention_heads")
    angles, tables = blocks.rope_angles(config, size), weights / "embeddings"

    x = blocks.embed(config, tables, "word_embeddings") + encoders.token_types(config, tables)
    x = encoders.layer_norm(x, weights / "emb_ln", config)
    for layer in blocks.layers(config, weights / "encoder"):
        x = encoders.layer_norm(
            x + _attention(x, layer / "attn", angles, size), layer / "norm1", config
        )
        x = encoders.layer_norm(x + _mlp(x, layer / "mlp", config), layer / "norm2", config)
    # Past the trained positions, the authors' code stretches RoPE by the text's length.
    window = config.count(config.spelling("max_trained_positions", "max_position_embeddings"))
    return pooled.encoder(checkpoint, weights, x, config, window)


def _attention(x: Op, weights: Weights, angles: Angles, size: int) -> Op:
    q, k, v = blocks.split_linear(x, weights / "Wqkv", [x.width] * 3)
    turned = Rotate(q, angles, size), Rotate(k, angles, size)
    mixed = Attention(*turned, v, size, size**-0.5, causal=False)
    return blocks.linear(mixed, weights / "out_proj", x.width)


def _mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("intermediate_size")
    return GatedMlp(x, blocks.take_mlp(weights, x.width, inner, ("fc12", "fc11", "fc2")))


_GGUF_ENDS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
}
_GGUF_LAYER = {
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_gate": "mlp.fc12",
    "ffn_up": "mlp.fc11",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    file.hyperparameters.only("rope.scaling.type", "none")
    config = encoders.gguf_config(file, "nomic_bert", {"rope.freq_base": "rope_theta"})
    return config, encoders.gguf_tensors(file, _GGUF_ENDS, _GGUF_LAYER, "encoder.layers")
