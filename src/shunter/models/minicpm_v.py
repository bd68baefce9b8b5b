"""MiniCPM-V 4.6: SigLIP on slices of any shape, merged 2×2 twice, in front of a Qwen3.5 hybrid."""

import math
from dataclasses import dataclass, replace
from functools import partial

from shunter import arithmetic
from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, qwen3_5
from shunter.models.blocks import gguf, image_processor, mmproj, siglip
from shunter.models.model import Model
from shunter.plan import Activate, Activation, Input, Op, Plan
from shunter.vision.stages import Forward, Grid, Stage, Vision, means, on_squares, within_squares
from shunter.vision.tiling import Size, Tiling, View

MODEL_TYPES = ("minicpmv4_6",)
GGUF_PROJECTORS = ("minicpmv4_6",)

_PLACEHOLDER = "<|image_pad|>"
_MERGES = {"16x": 2, "4x": 1}
_MOST_SLICES = 64


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip("mtp.*")
    text = checkpoint.config.section("text_config")
    text.only("model_type", *qwen3_5.MODEL_TYPES)
    hidden = qwen3_5.backbone(text, weights / "model.language_model")
    vision = _vision(checkpoint, weights / "model", hidden.width)
    return replace(blocks.language_model(checkpoint, weights, hidden, text), vision=vision)


def _vision(checkpoint: Checkpoint, weights: Weights, text_width: int) -> Vision:
    config, processor = checkpoint.config, image_processor.read(checkpoint)
    config.only("merger_times", 1)
    config.only("merge_kernel_size", [2, 2])
    config.section("vision_config").only("window_kernel_size", [2, 2])
    merges = processor.choice("downsample_mode", _MERGES, "16x")
    if merges != config.choice("downsample_mode", _MERGES, "16x"):
        raise config.error("downsample_mode", f"is not that of {processor.origin}")

    encoder = siglip.Siglip(config.section("vision_config"), weights / "vision_tower")
    stages = encoder.stages()
    if merges == 2:
        after = 1 + config.count("insert_layer_id", 6, least=0, most=encoder.depth - 1)
        stages[after + 1 : after + 1] = _window_merger(encoder, weights / "vision_tower.vit_merger")
    else:
        weights.skip("vision_tower.vit_merger.*")
    joined, merger = Input(4 * encoder.width), weights / "merger.mlp.0"
    normed = encoder.norm(joined, merger / "pre_norm", epsilon=1e-6)
    merged = _mlp(normed, merger, joined.width, Activation.GELU, text_width)
    stages += [encoder.final_norm(), Stage(Plan(merged), partial(on_squares, 2), 4)]

    processor.only("patch_size", encoder.patch_size)
    most = processor.count("max_slice_nums", 9, most=_MOST_SLICES)
    slicing = _Slicing(
        side=processor.count("scale_resolution", 448),
        token_side=encoder.patch_size * 2**merges,
        most=most if processor.flag("slice_mode", True) else 1,
        label="<image_id>{}</image_id>" if processor.flag("use_image_id", True) else "",
    )
    return Vision(
        _PLACEHOLDER,
        slicing.choose_tiling,
        image_processor.resampling(processor, image_processor.BICUBIC),
        image_processor.pixel_levels(processor),
        encoder.patch_size,
        stages,
    )


def _window_merger(encoder: siglip.Siglip, weights: Weights) -> list[Stage]:
    """Four neighbours attend to each other, and then become their mean plus an MLP of them."""
    attended = encoder.attend(Input(encoder.width), weights)
    normed = encoder.norm(Input(4 * encoder.width), weights / "pre_norm")
    merged = _mlp(normed, weights, 4 * encoder.inner, Activation.GELU_TANH, encoder.width)

    def merge(forward: Forward, grid: Grid) -> Grid:
        result = on_squares(2, forward, grid)
        result += means(grid, 2)
        return result

    return [Stage(Plan(attended), partial(within_squares, 2)), Stage(Plan(merged), merge, 4)]


def _mlp(x: Op, weights: Weights, inner: int, activation: Activation, width: int) -> Op:
    up = blocks.linear(x, weights / "linear_1", inner, bias=True)
    return blocks.linear(Activate(up, activation), weights / "linear_2", width, bias=True)


@dataclass(frozen=True, slots=True)
class _Slicing:
    """All of the image comes first. A large one is then cut into slices as square as can be.

    Each keeps its proportions, and has about `side` squared pixels.
    """

    side: int
    token_side: int
    """Of the square of pixels that becomes one token."""
    most: int
    label: str

    def choose_tiling(self, size: Size, tiled: bool) -> Tiling:
        overview = View((self._scaled(*size),))
        text = f"<image>{self._placeholders(overview)}</image>"
        wanted = min(math.ceil(size.width * size.height / self.side**2), self.most)
        if not tiled or wanted <= 1:
            return Tiling((overview,), text, self.label)

        columns, rows = self._grid(size, wanted)
        part = self._scaled(_count(size.width, columns), _count(size.height, rows))
        slices = View((Size(part.width * columns, part.height * rows),), columns, rows)
        line = f"<slice>{self._placeholders(slices)}</slice>" * columns
        return Tiling((overview, slices), text + "\n".join([line] * rows), self.label)

    def _grid(self, size: Size, wanted: int) -> tuple[int, int]:
        counts = range(max(wanted - 1, 2), min(wanted + 1, self.most) + 1)
        grids = [(n // rows, rows) for n in counts for rows in range(1, n + 1) if n % rows == 0]
        shape = arithmetic.log(size.width / size.height)
        return min(
            grids, key=lambda grid: (abs(shape - arithmetic.log(grid[0] / grid[1])), -grid[1])
        )

    def _scaled(self, width: int, height: int) -> Size:
        ratio = width / height
        height = int(self.side / math.sqrt(ratio))
        lengths = int(height * ratio), height
        return Size(*(_count(length, self.token_side) * self.token_side for length in lengths))

    def _placeholders(self, view: View) -> str:
        return _PLACEHOLDER * (view.tile.width * view.tile.height // self.token_side**2)


def _count(length: int, unit: int) -> int:
    return max(round(length / unit), 1)


_GGUF_WINDOW_MERGER = mmproj.SIGLIP_ATTENTION | {
    "ds_ln": "pre_norm",
    "ds_ffn_up": "linear_1",
    "ds_ffn_down": "linear_2",
}
_GGUF_MERGERS = {
    "mm.input_norm": "model.merger.mlp.0.pre_norm",
    "mm.up": "model.merger.mlp.0.linear_1",
    "mm.down": "model.merger.mlp.0.linear_2",
    **{
        f"v.vit_merger.{stored}": f"model.vision_tower.vit_merger.{name}"
        for stored, name in _GGUF_WINDOW_MERGER.items()
    },
}


def from_mmproj(file: Gguf, text: Config, tensors: gguf.Tensors) -> gguf.Restored:
    clip = mmproj.settings(file, text, "qwen3_5_text")
    mode = f"{clip.count('projector.scale_factor', 4) ** 2}x"
    merged_after = clip.list_of(int, "wa_layer_indexes", []) or [6]
    processor = {"downsample_mode": mode, "scale_resolution": clip.count("image_size")}
    config = mmproj.joint_config(clip, text, mmproj.siglip_config(file), **processor)
    config = config.updated(
        model_type="minicpmv4_6", downsample_mode=mode, insert_layer_id=merged_after[0]
    )
    vision = mmproj.siglip_tensors(file, "model.vision_tower", _GGUF_MERGERS)
    return config, mmproj.nested(tensors, "model.language_model") | vision
