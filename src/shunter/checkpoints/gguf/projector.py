"""Joins a GGUF language model and its `--mmproj` file into the checkpoint they were split from."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.gguf.container import Gguf, read_gguf
from shunter.errors import LoadError
from shunter.plan import Tensor

_BLOCK = re.compile(r"v\.blk\.(\d{1,9})\.(\w+)")
_ENCODER = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_ATTENTION = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
}
_LAYER = {**_ATTENTION, "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_WINDOW_MERGER = {
    **_ATTENTION,
    "ds_ln": "pre_norm",
    "ds_ffn_up": "linear_1",
    "ds_ffn_down": "linear_2",
}
_DIMENSIONS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "patch_size": "patch_size",
}

Values = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Projector:
    text_type: str
    """The `model_type` of the language model that it goes with."""
    text: str
    encoder: str
    own: Mapping[str, str]
    """The tensors that are not SigLIP's. Like the two prefixes, they are under `model.`."""
    settings: Callable[[Config], tuple[Values, Values]]
    """Its own keys of the config, and those of the image processor."""


def _idefics3(metadata: Config) -> tuple[Values, Values]:
    side = metadata.count("clip.vision.image_size")
    longest = metadata.count("clip.vision.preproc_image_size", 4 * side)
    return (
        {"scale_factor": metadata.count("clip.vision.projector.scale_factor")},
        {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": longest}},
    )


def _minicpm(metadata: Config) -> tuple[Values, Values]:
    scale = metadata.count("clip.vision.projector.scale_factor", 4)
    mode = {"downsample_mode": f"{scale**2}x"}
    merged_after = metadata.list_of(int, "clip.vision.wa_layer_indexes", []) or [6]
    return (
        {**mode, "insert_layer_id": merged_after[0]},
        {**mode, "scale_resolution": metadata.count("clip.vision.image_size")},
    )


_PROJECTORS = {
    "idefics3": _Projector(
        "llama",
        "text_model",
        "vision_model",
        {"mm.model.fc": "connector.modality_projection.proj"},
        _idefics3,
    ),
    "minicpmv4_6": _Projector(
        "qwen3_5_text",
        "language_model",
        "vision_tower",
        {
            "mm.input_norm": "merger.mlp.0.pre_norm",
            "mm.up": "merger.mlp.0.linear_1",
            "mm.down": "merger.mlp.0.linear_2",
            **{
                f"v.vit_merger.{a}": f"vision_tower.vit_merger.{b}"
                for a, b in _WINDOW_MERGER.items()
            },
        },
        _minicpm,
    ),
}


def with_projector(model: Checkpoint, path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata = file.metadata
    if metadata.text("general.architecture") != "clip":
        raise LoadError(f"{path} is not a vision projector")
    key = metadata.spelling("clip.projector_type", "clip.vision.projector_type")
    projector, kind = metadata.choice(key, _PROJECTORS), metadata.text(key)
    if model.path.is_dir():
        raise LoadError(f"--mmproj goes with a GGUF model, and {model.path} is not one")
    wanted = projector.text_type, metadata.count("clip.vision.projection_dim")
    found = model.config.text("model_type"), model.config.count("hidden_size")
    if wanted != found:
        raise LoadError(
            f"{path} is for a {wanted[0]} model of width {wanted[1]}, "
            f"but {model.path.name} is a {found[0]} model of width {found[1]}"
        )

    config, processor = projector.settings(metadata)
    for name in ("image_mean", "image_std"):
        processor[name] = metadata.list_of(float, f"clip.vision.{name}")
    config |= {
        "model_type": kind,
        "text_config": dict(model.config.values),
        "vision_config": _encoder_config(file),
        "image_processor": processor,
    }
    text = {re.sub(r"^model\.", f"model.{projector.text}.", n): t for n, t in model.tensors.items()}
    return replace(
        model,
        config=Config(config, metadata.origin),
        tensors=text | _renamed(file, projector),
        files=[*model.files, *file.files],
        projector_files=file.files,
    )


def _encoder_config(file: Gguf) -> Values:
    metadata = file.metadata
    metadata.with_defaults(**{"clip.use_gelu": False}).only("clip.use_gelu", True)
    config: Values = {
        name: metadata.count(f"clip.vision.{key}") for name, key in _DIMENSIONS.items()
    }
    config["layer_norm_eps"] = metadata.positive("clip.vision.attention.layer_norm_epsilon")
    # The file's own image size is that of a tile. The config's measures the table of positions.
    positions = file.tensors.get("v.position_embd.weight")
    config["image_size"] = math.isqrt(positions.shape[0] if positions else 1) * config["patch_size"]
    return config


def _renamed(file: Gguf, projector: _Projector) -> dict[str, Tensor]:
    layer = _LAYER
    up = file.tensors.get("v.blk.0.ffn_up.weight")
    if up and up.shape[-1] != file.metadata.count("clip.vision.embedding_length"):
        layer = {**_LAYER, "ffn_up": "mlp.fc2", "ffn_down": "mlp.fc1"}  # As older converters did.
    tensors = {}
    for stored, tensor in file.tensors.items():
        stem, _, suffix = stored.rpartition(".")
        if (block := _BLOCK.fullmatch(stem)) and block[2] in layer:
            name = f"{projector.encoder}.encoder.layers.{block[1]}.{layer[block[2]]}"
        elif stem in _ENCODER:
            name = f"{projector.encoder}.{_ENCODER[stem]}"
        elif stem in projector.own:
            name = projector.own[stem]
        else:
            raise LoadError(f"{file.files[0]}: tensor {stored} has no place in this model")
        tensors[f"model.{name}.{suffix}"] = tensor
    return tensors
