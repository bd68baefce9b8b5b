"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini: Llama with fused projections, and LongRoPE."""

import logging
from dataclasses import replace

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf
from shunter.models.blocks.rope import rope_settings
from shunter.models.model import Model
from shunter.plan import GatedMlp, Op

log = logging.getLogger(__name__)

MODEL_TYPES = ("phi3",)
GGUF_ARCHITECTURES = ("phi3",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())

_ORIGINAL = "original_max_position_embeddings"


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config.with_defaults(rms_norm_eps=1e-5, **{_ORIGINAL: 4096})
    config, context = _choose_factors(config, checkpoint.max_model_len)
    body, norm = weights / "model", blocks.RmsNorm.of(config)
    attention = blocks.SelfAttention(config, partial_rope=True, fused=True)
    window = blocks.sliding_window(config)
    if window and window >= context:  # As published, where there is meant to be none.
        window = None

    x = blocks.embed(config, body)
    for layer in blocks.layers(config, body):
        x += attention(norm(x, layer / "input_layernorm"), layer / "self_attn", window)
        x += _mlp(norm(x, layer / "post_attention_layernorm"), layer / "mlp", config)
    model = blocks.language_model(checkpoint, weights, norm(x, body / "norm"), config)
    return replace(model, context_length=context)


def _mlp(x: Op, weights: Weights, config: Config) -> Op:
    inner = config.count("intermediate_size")
    mlp = blocks.take_fused_mlp(weights, x.width, inner, "gate_up_proj.weight", "down_proj.weight")
    return GatedMlp(x, mlp, blocks.mlp_activation(config))


def _choose_factors(config: Config, max_model_len: int | None) -> tuple[Config, int]:
    """A config whose `short_factor` is the one to apply, and the window that goes with it.

    LongRoPE has one set of factors for sequences within the original context, and another for
    longer ones. A cache can hold only one, so the window that was asked for decides.
    """
    rope, longest = rope_settings(config), config.count("max_position_embeddings", 4096)
    kinds = {"default": False, "longrope": True, "su": True}
    if not rope.choice(rope.spelling("rope_type", "type"), kinds, "default"):
        return config, longest
    rope, original = rope.updated(rope_type="longrope"), config.count(_ORIGINAL)
    if max_model_len and max_model_len > original:
        names = {**rope.stored_as, "short_factor": f"{rope.prefix}long_factor"}  # For errors.
        rope = replace(rope, stored_as=names).updated(short_factor=rope.values.get("long_factor"))
        return config.updated(rope_scaling=rope), longest
    if not max_model_len and original < longest:
        log.warning(
            "The window is %d tokens. --max-model-len can raise it to %d", original, longest
        )
    return config.updated(rope_scaling=rope), min(original, longest)


_GGUF_KEYS = {
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.original_context_length": _ORIGINAL,
}
_GGUF_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def from_gguf(file: Gguf) -> gguf.Restored:
    own, tensors = file.hyperparameters, dict(file.tensors)
    config = gguf.decoder_config(file, "phi3", _GGUF_KEYS)
    # Microsoft's own files of the 4k models are older than the key. Zero means no window.
    usual = 2047 if own.count("context_length") == 4096 else 0
    window = own.count("attention.sliding_window", usual, least=0)
    rope, size = config.values["rope_parameters"], config.count("head_dim")
    for half in ("short", "long"):
        if factors := tensors.pop(f"rope_factors_{half}.weight", None):
            rope |= {"rope_type": "longrope", f"{half}_factor": gguf.rope_factors(factors, size)}
    if rope["rope_type"] == "longrope":
        rope["attention_factor"] = config.values.get("attention_factor")
    else:
        config.only("attention_factor", 1.0)
    config = config.updated(sliding_window=window or None, rope_parameters=rope)
    return config, gguf.decoder_tensors(replace(file, tensors=tensors), config, _GGUF_LAYER)
