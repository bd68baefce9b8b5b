"""Gemma 3: norms on both sides of each branch, and mostly windowed layers. Also EmbeddingGemma."""

from dataclasses import replace
from functools import partial

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.errors import LoadError
from shunter.models import blocks, gemma3_vision
from shunter.models.blocks import gguf, ollama, pooled, towers
from shunter.models.blocks.attention import FULL, SLIDING
from shunter.models.blocks.decoder import layer_count
from shunter.models.blocks.rope import context_length
from shunter.models.model import Model
from shunter.plan import Activation, GatedMlp, Op

MODEL_TYPES = ("gemma3", "gemma3_text")
GGUF_ARCHITECTURES = ("gemma3", "gemma-embedding")
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())

# Those of transformers, to which the multimodal releases leave most of their settings.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = blocks.text_config(checkpoint.config).with_defaults(**_DEFAULTS)
    if config.flag("use_bidirectional_attention", False):
        return _encoder(checkpoint, weights, config)
    tower = partial(gemma3_vision.build, checkpoint, weights, config)
    vision = towers.optional_vision(checkpoint, weights, towers.LLAVA_TOWER, tower)
    weights, body = blocks.llava_text_weights(checkpoint.config, weights)
    if "text_config" in checkpoint.config:
        config.only("final_logit_softcapping")  # With a tower, transformers would ignore it.
    hidden = _backbone(config, body, images=bool(vision))
    model = language_model(checkpoint, weights, hidden, _with_rope(config, FULL))
    return replace(model, vision=vision)


def _encoder(checkpoint: Checkpoint, weights: Weights, config: Config) -> Model:
    if checkpoint.gguf and "dense_2.linear.weight" not in weights and not checkpoint.pooling:
        raise LoadError(
            f"{checkpoint.path} lacks EmbeddingGemma's dense layers, so its vectors are not the "
            "model's: convert it with --sentence-transformers-dense-modules, or add --pooling mean"
        )
    hidden = _backbone(config, pooled.body(weights, "model", "embed_tokens.weight"), causal=False)
    weights.skip("lm_head.*")
    positions = context_length(_with_rope(config, FULL))
    return pooled.encoder(checkpoint, weights, hidden, config, positions)


def _backbone(config: Config, body: Weights, *, causal: bool = True, images: bool = False) -> Op:
    config.only("attn_logit_softcapping")
    norm = blocks.RmsNorm.of(config, offset=1.0)
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    attend = partial(blocks.SelfAttention, scale=scale, head_norm=norm, causal=causal)
    attention = {
        kind: attend(_with_rope(config, kind), bidirectional_images=images)
        for kind in (FULL, SLIDING)
    }
    window = blocks.sliding_window(config, 4096)
    # An encoder's window lies half on each side.
    windows = {FULL: None, SLIDING: window if causal or not window else window // 2 + 1}
    kinds = layer_types(config, config.count("sliding_window_pattern", 6))

    x = blocks.embed(config, body)
    x *= x.width**0.5
    for layer, kind in zip(blocks.layers(config, body), kinds, strict=True):
        normed = norm(x, layer / "input_layernorm")
        mixed = attention[kind](normed, layer / "self_attn", windows[kind])
        x += norm(mixed, layer / "post_attention_layernorm")
        fed = mlp(norm(x, layer / "pre_feedforward_layernorm"), layer / "mlp", config)
        x += norm(fed, layer / "post_feedforward_layernorm")
    return norm(x, body / "norm")


def _with_rope(config: Config, kind: str) -> Config:
    """Before version 5 of transformers, the settings of both kinds were at the top level."""
    rope = rope_section(config, kind)
    if kind == FULL:
        rope = rope.updated(**config.section("rope_scaling").values)
        base = config.positive("rope_theta", 1e6)
    else:
        base = config.positive("rope_local_base_freq", 1e4)
    return config.updated(rope_scaling=None, rope_parameters=rope.with_defaults(rope_theta=base))


def rope_section(config: Config, kind: str) -> Config:
    parameters = config.section("rope_parameters")
    if parameters.values and kind not in parameters:
        raise parameters.error(kind, "is missing")
    return parameters.section(kind)


def layer_types(config: Config, period: int = 6) -> list[str]:
    """Unless the config lists them, the last layer of each `period` sees the whole context."""
    numbers = range(1, layer_count(config) + 1)
    usual = [SLIDING if number % period else FULL for number in numbers]
    return blocks.layer_types(config, (FULL, SLIDING), usual)


def mlp(x: Op, weights: Weights, config: Config, widening: int = 1) -> Op:
    config.only("hidden_activation", "gelu_pytorch_tanh")
    inner = widening * config.count("intermediate_size")
    return GatedMlp(x, blocks.take_mlp(weights, x.width, inner), Activation.GELU_TANH)


def language_model(checkpoint: Checkpoint, weights: Weights, hidden: Op, config: Config) -> Model:
    key = "final_logit_softcapping"
    softcap = config.positive(key) if key in config else None
    return blocks.language_model(checkpoint, weights, hidden, config, tied=True, softcap=softcap)


GGUF_KEYS = {
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
}
GGUF_LAYER = (gguf.ATTENTION | gguf.MLP) | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 62


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    if "dense.0.weight" in file.tensors:
        raise ollama.refusal(file, "EmbeddingGemma, stored as if it were Gemma 3")
    # Its multimodal files lack the first key, and only its others have the second.
    if "attention.layer_norm_rms_epsilon" not in own or "rope.local.freq_base" in own:
        raise ollama.refusal(file, "Gemma 3, whose RoPE scaling and soft-capping it misstates")
    encodes = file.metadata.text("general.architecture") == "gemma-embedding"
    keys = {**GGUF_KEYS, "attention.causal": "is_causal"} if encodes else GGUF_KEYS
    config = gguf_config(file, "gemma3_text", keys).updated(use_bidirectional_attention=encodes)
    # No key records the scale of attention. Only the 27B's is not that of its head size.
    scalar: float = config.count("head_dim")
    if config.count("num_hidden_layers") == _LAYERS_OF_27B:
        scalar = config.count("hidden_size") / config.count("num_attention_heads")
    config = config.updated(query_pre_attn_scalar=scalar)
    dense = {name: f"{name}.linear" for name in ("dense_2", "dense_3")}
    tensors = gguf.decoder_tensors(file, config, GGUF_LAYER, ends=dense)
    return config, gguf.edit(tensors, {"*norm.weight": gguf.minus_one})


def gguf_config(file: Gguf, model_type: str, keys: dict[str, str]) -> Config:
    """With the kind of each layer, and the RoPE of each kind."""
    own, pattern = file.hyperparameters, "attention.sliding_window_pattern"
    config = gguf.decoder_config(file, model_type, keys)
    if "attention.sliding_window" not in own:
        kinds = layer_types(config, period=1)
    elif isinstance(own.values.get(pattern), list):
        kinds = [SLIDING if flag else FULL for flag in gguf.per_layer(own, pattern)]
    else:
        kinds = layer_types(config, own.count(pattern, 6))
    local = {"rope_theta": config.positive("rope_local_base_freq", 1e4)}
    ropes = {FULL: config.section("rope_parameters").values, SLIDING: local}
    return config.updated(layer_types=kinds, rope_parameters=ropes)
