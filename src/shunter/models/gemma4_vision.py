"""Gemma 4's towers. Every image is scaled to fill a budget of tokens, and keeps its proportions.

Most releases have an encoder with the text model's layers, whose patches are then pooled.
`gemma4_unified` has none: it projects the pixels of each token straight into the text model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks
from shunter.models.blocks import gguf, image_processor, mmproj, towers
from shunter.models.blocks.decoder import layer_count
from shunter.models.blocks.rope import COLUMN, LINE, axial_angles
from shunter.plan import (
    Activate,
    Array,
    Attention,
    Clamp,
    Input,
    Linear,
    Norm,
    Op,
    Plan,
    Rotate,
    Tensor,
)
from shunter.vision.stages import Forward, Grid, Stage, Vision, means, on_patches, on_squares
from shunter.vision.tiling import Size, Tiling, View

GGUF_PROJECTORS = ("gemma4v", "gemma4uv")

_START, _PLACEHOLDER, _END = "<|image>", "<|image|>", "<image|>"
_UNIFIED = "gemma4_unified"
_BUDGETS = (70, 140, 280, 560, 1120)
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10_240,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
}

_Project = Callable[[Op], Plan]
"""The end of either tower."""


def build(checkpoint: Checkpoint, weights: Weights, text: Config) -> Vision:
    config = checkpoint.config.section("vision_config").with_defaults(**_DEFAULTS)
    patch, pooling = config.count("patch_size"), config.count("pooling_kernel_size")
    processor = image_processor.read(checkpoint).with_defaults(do_normalize=False)
    processor.only("patch_size", patch)
    processor.only("pooling_kernel_size", pooling)
    processor.only("max_soft_tokens", *_BUDGETS)
    budget = processor.count("max_soft_tokens", 280)
    levels = image_processor.pixel_levels(processor)

    def project(x: Op) -> Plan:
        width, x = text.count("hidden_size"), _plain_norm(x, x.width, config)
        x = blocks.linear(x, weights / "embed_vision.embedding_projection", width)
        # The text model scales all of its input up, which is meant only for tokens.
        return Plan(x * width**-0.5)

    if checkpoint.config.text("model_type") == _UNIFIED:
        stages = _embedder(config, weights / "vision_embedder", budget, project)
    else:
        levels = 2 * (levels - np.float32(0.5))
        stages = _encoder(config, weights / "vision_tower", budget * pooling, project)
    return Vision(
        _PLACEHOLDER,
        _Resizing(patch * pooling, budget).choose_tiling,
        image_processor.resampling(processor, image_processor.BICUBIC),
        levels,
        patch,
        stages,
        max_patches=budget * pooling**2,
        max_span=budget,
    )


def is_bidirectional(config: Config) -> bool:
    """Whether an image's rows also see those ahead of them, in the layers with a window.

    Full layers stay causal, as in Google's library. transformers' forward pass of `gemma4_unified`
    differs in that, from its own masks for generation too.
    """
    unified = config.text("model_type") == _UNIFIED
    return bool(config.section("text_config").values.get("use_bidirectional_attention", unified))


def _embedder(config: Config, weights: Weights, longest: int, project: _Project) -> list[Stage]:
    """`longest` is the most patches on a side."""
    pooling = config.count("pooling_kernel_size")
    side = config.count("patch_size") * pooling
    width, size = config.count("mm_embed_dim"), config.count("mm_posemb_size", least=longest)
    norm = partial(towers.layer_norm, epsilon=1e-5)
    x = norm(Input(side * side * 3), weights / "patch_ln1")
    x = norm(blocks.linear(x, weights / "patch_dense", width, bias=True), weights / "patch_ln2")
    table = _first_axes_swapped(weights.take("pos_embedding", size, 2, width))
    return [
        Stage(Plan(x), partial(_with_positions, side, table), pooling**2),
        Stage(project(norm(Input(width), weights / "pos_norm")), on_patches, pooling**2),
    ]


def _encoder(config: Config, weights: Weights, longest: int, project: _Project) -> list[Stage]:
    width, side = config.count("hidden_size"), config.count("patch_size")
    patches = blocks.linear(Input(side * side * 3), weights / "patch_embedder.input_proj", width)
    size = config.count("position_embedding_size", least=longest)
    table = weights.take("patch_embedder.position_embedding_table", 2, size, width)
    return [
        Stage(Plan(patches), partial(_with_positions, side, table)),
        *(_layer(config, weights / "encoder.layers" / i) for i in range(layer_count(config))),
        _pooler(config, weights, project(Input(width))),
    ]


def _with_positions(side: int, table: Tensor, forward: Forward, pixels: Grid) -> Grid:
    """`table` has a row for each column of patches, and then one for each line."""
    grid = on_squares(side, forward, pixels)
    lines, columns, _ = grid.shape
    grid += table[0].rows(0, columns).floats() + table[1].rows(0, lines).floats()[:, None]
    return grid


def _layer(config: Config, weights: Weights) -> Stage:
    norm, project = blocks.RmsNorm.of(config), partial(_clipped_linear, config)
    x: Op = Input(config.count("hidden_size"))
    mixed = _attention(norm(x, weights / "input_layernorm"), weights / "self_attn", config)
    x += norm(mixed, weights / "post_attention_layernorm")

    normed = norm(x, weights / "pre_feedforward_layernorm")
    inner = config.count("intermediate_size")
    gate, up = (project(normed, weights / f"mlp.{name}_proj", inner) for name in ("gate", "up"))
    activation = blocks.mlp_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    fed = project(Activate(gate, activation) * up, weights / "mlp.down_proj", x.width)
    return Stage(Plan(x + norm(fed, weights / "post_feedforward_layernorm")))


def _attention(x: Op, weights: Weights, config: Config) -> Op:
    size, heads = config.count("head_dim"), config.count("num_attention_heads")
    if heads % (kv_heads := config.count("num_key_value_heads")):
        raise config.error("num_key_value_heads", f"does not divide {heads} query heads")
    angles = axial_angles(config, size, 100, (COLUMN, LINE))

    def turned(name: str, count: int) -> Op:
        # Each half of a head has one axis, and pairs of its own. `Rotate` pairs across the head.
        order = np.arange(count * size).reshape(count, 2, 2, -1).swapaxes(1, 2).ravel()
        projected = _clipped_linear(config, x, weights / f"{name}_proj", len(order), order)
        gains = weights.take(f"{name}_norm.weight", size).take(order[:size])
        return Rotate(Norm(projected, gains, blocks.RmsNorm.of(config).epsilon), angles, size)

    q, k = turned("q", heads), turned("k", kv_heads)
    v = _plain_norm(_clipped_linear(config, x, weights / "v_proj", k.width), size, config)
    mixed = Attention(q, k, v, size, 1.0, causal=False)
    return _clipped_linear(config, mixed, weights / "o_proj", x.width)


def _clipped_linear(
    config: Config, x: Op, weights: Weights, width: int, order: Array | None = None
) -> Op:
    """`order` rearranges the columns of the result."""

    def clip(y: Op, side: str) -> Op:
        if not config.flag("use_clipped_linears", False):
            return y
        return Clamp(y, weights.take(f"{side}_min"), weights.take(f"{side}_max"))

    weight = weights.take("linear.weight", width, x.width)
    return clip(Linear(clip(x, "input"), weight if order is None else weight.take(order)), "output")


def _plain_norm(x: Op, size: int, config: Config) -> Op:
    return Norm(x, Tensor.of(np.ones(size, np.float32)), blocks.RmsNorm.of(config).epsilon)


def _pooler(config: Config, weights: Weights, projection: Plan) -> Stage:
    width, side = config.count("hidden_size"), config.count("pooling_kernel_size")
    bias, scale = Tensor.of(np.zeros(width)), Tensor.of(np.ones(width))
    if config.flag("standardize", False):
        bias, scale = weights.take("std_bias", width), weights.take("std_scale", width)

    def pool(forward: Forward, grid: Grid) -> Grid:
        pooled = means(grid, side) * math.sqrt(width)
        return on_patches(forward, (pooled - bias.floats()) * scale.floats())

    return Stage(projection, pool, side**2)


@dataclass(frozen=True, slots=True)
class _Resizing:
    side: int
    """Of the square of pixels that becomes one token."""
    budget: int

    def choose_tiling(self, size: Size, detailed: bool) -> Tiling:
        side, budget = self.side, self.budget if detailed else _BUDGETS[0]
        scale = math.sqrt(budget * side**2 / (size.width * size.height))
        # A side that is too short gets one token all the same, at the other's expense.
        columns, lines = (min(max(int(scale * n / side), 1), budget) for n in size)
        view = View((Size(columns * side, lines * side),))
        return Tiling((view,), _START + _PLACEHOLDER * columns * lines + _END)


_GGUF_LINEARS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **gguf.MLP,
}
_GGUF_LAYER = {
    **_GGUF_LINEARS,
    **{f"{stored}.weight": f"{name}.linear.weight" for stored, name in _GGUF_LINEARS.items()},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GGUF_ENCODER = {
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
}
_GGUF_EMBEDDER = {
    "v.patch_norm.1": "model.vision_embedder.patch_ln1",
    "v.patch_embd": "model.vision_embedder.patch_dense",
    "v.patch_norm.2": "model.vision_embedder.patch_ln2",
    "v.position_embd.weight": "model.vision_embedder.pos_embedding",
    "v.patch_norm.3": "model.vision_embedder.pos_norm",
}
_GGUF_AUDIO = ("a.", "mm.a.")


def from_mmproj(file: Gguf, text: Config, tensors: gguf.Tensors) -> gguf.Restored:
    clip = mmproj.settings(file, text, "gemma4_text")
    unified = mmproj.projector_type(file) == "gemma4uv"
    width, positions = clip.count("embedding_length"), file.tensors.get("v.position_embd.weight")
    size = positions.size // (2 * width) if positions else None
    vision = clip.renamed(
        mmproj.ENCODER_KEYS
        | {"attention.layer_norm_epsilon": "rms_norm_eps"}
        | {"projector.scale_factor": "pooling_kernel_size"}
    )
    if unified:
        vision = vision.updated(mm_embed_dim=width, mm_posemb_size=size)
    else:
        heads = clip.count("attention.head_count")
        vision = vision.updated(
            num_key_value_heads=heads,
            head_dim=width // heads,
            position_embedding_size=size,
            use_clipped_linears="v.blk.0.attn_q.input_max" in file.tensors,
            standardize="v.std_bias" in file.tensors,
        )
    # No key records this. The releases with inputs for each layer are those that go without.
    if not text.count("hidden_size_per_layer_input", least=0):
        text = text.updated(use_bidirectional_attention="vision")
    config = mmproj.joint_config(clip, text, vision)
    tensors = mmproj.nested(tensors, "model.language_model") | _tensors(file, width, unified)
    return config.updated(model_type=_UNIFIED if unified else "gemma4"), tensors


def _tensors(file: Gguf, width: int, unified: bool) -> gguf.Tensors:
    seeing = {name: each for name, each in file.tensors.items() if not name.startswith(_GGUF_AUDIO)}
    ends = {"mm.input_projection": "model.embed_vision.embedding_projection"}
    ends |= _GGUF_EMBEDDER if unified else _GGUF_ENCODER
    layers = "model.vision_tower.encoder.layers"
    tower = gguf.rename(replace(file, tensors=seeing), ends, _GGUF_LAYER, "v.blk", layers)
    edits: gguf.Edits = {
        "*.input_proj.weight": lambda kernel: _channels_last(kernel, width),
        "*.patch_dense.weight": lambda kernel: _channels_last(kernel, width),
        "*.patch_ln1.*": _channels_last,
        "*.pos_embedding": _first_axes_swapped,
        "*put_m[ia][nx]": Tensor.reshaped,  # The converter gives each bound an axis.
    }
    return gguf.edit(tower, edits)


def _channels_last(tensor: Tensor, *rows: int) -> Tensor:
    """The converter lays out the pixels of a patch one channel after another."""
    pixels = tensor.size // (3 * math.prod(rows))
    planes = gguf.computed(np.asarray, tensor).reshaped(*rows, 3, pixels)
    return planes.rearrange(lambda values: values.swapaxes(-1, -2), (*rows, 3 * pixels))


def _first_axes_swapped(tensor: Tensor) -> Tensor:
    shape = *tensor.shape[1::-1], *tensor.shape[2:]
    return tensor.rearrange(lambda values: values.swapaxes(0, 1), shape)
