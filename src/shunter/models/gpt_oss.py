"""OpenAI's gpt-oss: attention sinks, alternating windows, and clamped experts with biases."""

from dataclasses import replace

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, ollama
from shunter.models.model import Model
from shunter.plan import Activation, Mlp, Tensor

MODEL_TYPES = ("gpt_oss",)
GGUF_ARCHITECTURES = ("gpt-oss", "gptoss")
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_GGUF_LAYER = (gguf.ATTENTION | gguf.experts(router="router")) | {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    # Ollama's names.
    "attn_out": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    body = weights / "model"
    config = checkpoint.config.with_defaults(
        attention_bias=True, rms_norm_eps=1e-5, rope_theta=150_000, rope_parameters=_YARN
    )
    config.only("swiglu_limit", 7.0)
    config.only("swiglu_alpha", 1.702)
    layers = blocks.layers(config, body)
    kinds = ("sliding_attention", "full_attention")
    config = config.with_defaults(layer_types=[kinds[i % 2] for i in range(len(layers))])
    norm = blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, sinks=True)
    moe = blocks.SparseMoe(
        config, _take_experts, "router", router_bias=True, activation=Activation.CLAMPED_SILU
    )

    x = blocks.embed(config, body)
    windows = blocks.attention_windows(config, blocks.sliding_window(config, 128))
    for layer, window in zip(layers, windows, strict=True):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn", window)
        x += moe(norm(x, layer / "post_attention_layernorm"), layer / "mlp")
    return blocks.language_model(checkpoint, weights, norm(x, body / "norm"))


def _take_experts(weights: Weights, count: int, outer: int, inner: int) -> list[Mlp]:
    """The rows of gate and up alternate."""
    weights /= "experts"
    both = _matrices(weights, "gate_up_proj", count, 2 * inner, outer)
    down = _matrices(weights, "down_proj", count, outer, inner)
    both_bias = weights.take("gate_up_proj_bias", count, 2 * inner)
    down_bias = weights.take("down_proj_bias", count, outer)
    gate, up = ((first, 2 * inner, 2) for first in (0, 1))
    return [
        Mlp(
            both[e].slice(*gate),
            both[e].slice(*up),
            down[e],
            (both_bias[e].slice(*gate), both_bias[e].slice(*up), down_bias[e]),
        )
        for e in range(count)
    ]


def _matrices(weights: Weights, name: str, count: int, rows: int, columns: int) -> list[Tensor]:
    if f"{name}_blocks" not in weights:
        stack = weights.take(name, count, columns, rows)
        return [stack[e].transposed() for e in range(count)]
    return weights.take_mxfp4_stack(name, count, rows, columns)


def from_gguf(file: Gguf) -> gguf.Restored:
    if file.metadata.text("general.architecture") == "gptoss":  # Ollama's spelling.
        if any(".attn_qkv." in name or ".ffn_gate_up_exps." in name for name in file.tensors):
            raise ollama.refusal(file, "gpt-oss with fused projections")
        implied = {"gptoss.rope.scaling.type": "yarn"}
        file = replace(file, metadata=file.metadata.with_defaults(**implied))
    config = gguf.decoder_config(file, "gpt_oss").updated(attention_bias=True)
    # The pattern is a period, or a flag for each layer.
    alternate = [index % 2 == 0 for index in range(config.count("num_hidden_layers"))]
    file.hyperparameters.only("attention.sliding_window_pattern", 2, alternate)
    config = config.updated(rope_parameters=config.values["rope_parameters"] | {"truncate": False})
    return config, gguf.decoder_tensors(file, config, _GGUF_LAYER)
