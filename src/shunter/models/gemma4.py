"""Gemma 4: Gemma 3's layers, with wider heads where they see the whole context.

E2B and E4B add an embedding for each layer, and their last layers borrow keys and values. The
26B-A4B adds experts beside each MLP. `gemma4_unified` differs only in how it reads other media.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.checkpoints.config import MAX_MAGNITUDE
from shunter.models import blocks, gemma3, gemma4_vision
from shunter.models.blocks import gguf, ollama, towers
from shunter.models.blocks.attention import FULL, SLIDING
from shunter.models.blocks.decoder import layer_count
from shunter.models.blocks.moe import take_experts
from shunter.models.model import Model
from shunter.plan import (
    Activate,
    Activation,
    Attention,
    Columns,
    Experts,
    LearnedRoute,
    Lookup,
    Norm,
    Op,
    Tensor,
)

MODEL_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
GGUF_ARCHITECTURES = ("gemma4",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion())

_VISION = ("model.vision_tower.*", "model.vision_embedder.*", "model.embed_vision.*")
_AUDIO = ("model.audio_tower.*", "model.embed_audio.*")
_OLLAMA_TOWERS = (*ollama.BUNDLED, "a.*")
_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_theta": 1e4},
    },
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip(*_AUDIO, *_OLLAMA_TOWERS)
    config, body = text_settings(checkpoint.config), weights / "model"
    if "text_config" in checkpoint.config or "language_model.embed_tokens.weight" in body:
        body /= "language_model"
    config.only("use_bidirectional_attention", "vision")
    config.only("rope_scaling")
    tower = partial(gemma4_vision.build, checkpoint, weights / "model", config)
    vision = towers.optional_vision(checkpoint, weights, _VISION, tower)
    both_ways = (SLIDING,) if vision and gemma4_vision.is_bidirectional(checkpoint.config) else ()
    norm = blocks.RmsNorm.of(config)
    kinds = [*gemma3.layer_types(config)[:-1], FULL]  # transformers insists on the last.
    configs = {kind: settings_of(kind, kinds, config) for kind in dict.fromkeys(kinds)}
    attention = {kind: _Attention(each, kind, kind in both_ways) for kind, each in configs.items()}
    first_borrower = len(kinds) - config.count("num_kv_shared_layers", 0, least=0, most=len(kinds))
    if set(kinds[:first_borrower]) != set(kinds):
        raise config.error("num_kv_shared_layers", "leaves a kind of layer no keys to borrow")

    x = blocks.embed(config, body)
    x *= x.width**0.5
    inputs = _per_layer_inputs(x, body, config)
    for index, layer in enumerate(blocks.layers(configs[FULL], body)):
        borrows = index >= first_borrower
        normed = norm(x, layer / "input_layernorm")
        mixed = attention[kinds[index]](normed, layer / "self_attn", borrows)
        x += norm(mixed, layer / "post_attention_layernorm")

        widening = 2 if borrows and config.flag("use_double_wide_mlp", False) else 1
        normed = norm(x, layer / "pre_feedforward_layernorm")
        fed = gemma3.mlp(normed, layer / "mlp", config, widening)
        if config.flag("enable_moe_block", False):
            fed = norm(fed, layer / "post_feedforward_layernorm_1")
            fed += norm(_experts(x, layer, config), layer / "post_feedforward_layernorm_2")
        x += norm(fed, layer / "post_feedforward_layernorm")

        if inputs:
            size = inputs.width // len(kinds)
            gate = blocks.linear(x, layer / "per_layer_input_gate", size)
            own = Columns(inputs, index * size, (index + 1) * size)
            gated = Activate(gate, Activation.GELU_TANH) * own
            added = blocks.linear(gated, layer / "per_layer_projection", x.width)
            x += norm(added, layer / "post_per_layer_input_norm")
        x *= layer.take("layer_scalar", 1).take(np.zeros(x.width, int))  # For every column.
    model = gemma3.language_model(checkpoint, weights, norm(x, body / "norm"), configs[FULL])
    return replace(model, vision=vision)


class _Attention:
    """That of all the layers of one kind. Borrowers read the latest one's keys and values."""

    def __init__(self, config: Config, kind: str, bidirectional_images: bool) -> None:
        self.attend = partial(Attention, bidirectional_images=bidirectional_images)
        self.heads = blocks.SelfAttention(config)
        self.norm = blocks.RmsNorm.of(config)
        self.window = config.count("sliding_window") if kind == SLIDING else None
        self.one_projection = kind == FULL and config.flag("attention_k_eq_v", False)
        self.ones = Tensor.of(np.ones(self.heads.head_size, np.float32))

    def __call__(self, x: Op, weights: Weights, borrows: bool) -> Op:
        heads, size = self.heads, self.heads.head_size
        project = partial(blocks.linear, bias=heads.output_bias)
        q = project(x, weights / "q_proj", heads.heads * size)
        if borrows:
            weights.skip("[kv]_proj.*", "k_norm.*")  # The first releases store them all the same.
        else:
            k = project(x, weights / "k_proj", heads.kv_heads * size)
            v = k if self.one_projection else project(x, weights / "v_proj", k.width)
            self.k = heads.rotate(self.norm(k, weights / "k_norm", size))
            self.v = Norm(v, self.ones, self.norm.epsilon)
        q = heads.rotate(self.norm(q, weights / "q_norm", size))
        mixed = self.attend(q, self.k, self.v, size, 1.0, self.window)
        return project(mixed, weights / "o_proj", x.width)


def text_settings(config: Config) -> Config:
    unified = "unified" in config.text("model_type", "")
    return blocks.text_config(config).with_defaults(**(_UNIFIED_DEFAULTS if unified else _DEFAULTS))


def settings_of(kind: str, kinds: list[str], config: Config) -> Config:
    """The config as the layers of one kind see it."""
    own: dict[str, object] = {}
    if "per_layer_config" in config.values:  # How transformers saves the `global` keys below.
        listed = config.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
        first, *rest = (by_layer.get(str(i), {}) for i, each in enumerate(kinds) if each == kind)
        if first.keys() - {"head_dim", "num_key_value_heads"} or any(e != first for e in rest):
            raise config.error("per_layer_config", "may only size the heads of a kind of layer")
        own |= first
    elif kind == FULL:
        own["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    rope = gemma3.rope_section(config, kind)
    return config.updated(**own, rope_parameters=rope, per_layer_config=None)


def _per_layer_inputs(x: Op, weights: Weights, config: Config) -> Op | None:
    """Side by side, what each layer is told of the token: a row of a table, and a view of `x`."""
    if not (size := config.count("hidden_size_per_layer_input", least=0)):
        return None
    tokens, width = config.count("vocab_size"), size * layer_count(config)
    config.only("vocab_size_per_layer_input", tokens)
    table = weights.take("embed_tokens_per_layer.weight", tokens, width)
    padding = config.count("pad_token_id", 0, least=0, most=tokens - 1)
    rows = Lookup(table, image_token=padding) * math.sqrt(size)
    view = blocks.linear(x, weights / "per_layer_model_projection", width) * x.width**-0.5
    view = blocks.RmsNorm.of(config)(view, weights / "per_layer_projection_norm", size)
    return (view + rows) * math.sqrt(0.5)


def _experts(x: Op, layer: Weights, config: Config) -> Op:
    norm, router = blocks.RmsNorm.of(config), layer / "router"
    count = config.count("num_experts")
    normed = Norm(x, router.take("scale", x.width), norm.epsilon) * x.width**-0.5
    logits = blocks.linear(normed, router / "proj", count)
    scales = router.take("per_expert_scale", count)
    route = LearnedRoute(config.count("top_k_experts", most=count), logits, scales=scales)

    fused = partial(blocks.fused_experts, gate_up="experts.gate_up_proj", down="experts.down_proj")
    experts = take_experts(layer, count, x.width, config.count("moe_intermediate_size"), fused)
    normed = norm(x, layer / "pre_feedforward_layernorm_2")
    return Experts(normed, route, tuple(experts), Activation.GELU_TANH)


_GGUF_KEYS = gemma3.GGUF_KEYS | {
    "attention.key_length_swa": "sliding_head_dim",
    "attention.value_length_swa": "sliding_value_dim",
    "rope.dimension_count_swa": "sliding_rotary_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "top_k_experts",
}
_GGUF_ENDS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GGUF_LAYER = gemma3.GGUF_LAYER | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
}


def from_gguf(file: Gguf) -> gguf.Restored:
    own, sparse = file.hyperparameters, gguf.has_experts(file)
    config = gemma3.gguf_config(file, "gemma4_text", _GGUF_KEYS)
    sizes = {SLIDING: config.count("sliding_head_dim"), FULL: config.count("head_dim")}
    config.only("sliding_rotary_dim", sizes[SLIDING])
    rope, kinds = config.values["rope_parameters"][FULL], config.list_of(str, "layer_types")
    if "factors" in rope:  # The pairs that stand still have 1e30, which float32 rounds up.
        rope["factors"] = [min(factor, MAX_MAGNITUDE) for factor in rope["factors"]]
    kv_heads = _per_layer(own, "attention.head_count_kv")
    for i, kind in enumerate(kinds):  # The usual split takes all layers to be alike.
        parts = dict.fromkeys((f"{i}.attn_k", f"{i}.attn_v"), kv_heads[i] * sizes[kind])
        file = gguf.split(file, f"{i}.attn_qkv", f"{i}.attn_q", parts)

    # One layer of each kind speaks for the rest, whose tensors are then held to its shapes.
    first = {kind: kinds.index(kind) if kind in kinds else 0 for kind in sizes}
    widths = _per_layer(own, "feed_forward_length")
    config = config.updated(
        head_dim=sizes[SLIDING],
        global_head_dim=sizes[FULL],
        num_key_value_heads=kv_heads[first[SLIDING]],
        num_global_key_value_heads=kv_heads[first[FULL]],
        attention_k_eq_v=f"blk.{first[FULL]}.attn_v.weight" not in file.tensors,
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        enable_moe_block=sparse,
    )
    tensors = gguf.decoder_tensors(file, config, _GGUF_LAYER, _OLLAMA_TOWERS, _GGUF_ENDS)
    if sparse:  # The file's scales have already become the gains of the experts' last matrices.
        ones = Tensor.of(np.broadcast_to(np.float32(1), config.count("num_experts")))
        tensors |= {f"model.layers.{i}.router.per_expert_scale": ones for i in range(len(kinds))}
    return config, tensors


def _per_layer(own: Config, key: str) -> list[int]:
    if key not in own:
        raise own.error(key, "is missing")
    return gguf.per_layer(own, key)
