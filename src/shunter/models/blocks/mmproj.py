"""Joins a GGUF language model and its `--mmproj` file into the checkpoint they were split from."""

import math
import re
from collections.abc import Mapping

from shunter.checkpoints import Config, Gguf
from shunter.errors import LoadError
from shunter.models.blocks import gguf

SIGLIP_ATTENTION = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
}
_SIGLIP_ENDS = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}


def joint_config(file: Gguf, text: Config, text_type: str, **processor: object) -> Config:
    """Nests the `text` model's config, which must be of `text_type`, beside SigLIP's."""
    clip = file.metadata.under("clip.vision")
    wanted = text_type, clip.count("projection_dim")
    if wanted != (found := (text.text("model_type"), text.count("hidden_size"))):
        raise LoadError(
            f"{file.files[0]} is for a {wanted[0]} model of width {wanted[1]}, "
            f"but {text.origin} is a {found[0]} model of width {found[1]}"
        )
    file.metadata.with_defaults(**{"clip.use_gelu": False}).only("clip.use_gelu", True)
    # The file's own image size is that of a tile. The config's measures the table of positions.
    positions = file.tensors.get("v.position_embd.weight")
    encoder = {
        "hidden_size": clip.count("embedding_length"),
        "intermediate_size": clip.count("feed_forward_length"),
        "num_hidden_layers": clip.count("block_count"),
        "num_attention_heads": clip.count("attention.head_count"),
        "layer_norm_eps": clip.positive("attention.layer_norm_epsilon"),
        "patch_size": clip.count("patch_size"),
        "image_size": math.isqrt(positions.shape[0] if positions else 1) * clip.count("patch_size"),
    }
    processor |= {key: clip.list_of(float, key) for key in ("image_mean", "image_std")}
    values = {"text_config": text, "vision_config": encoder, "image_processor": processor}
    return Config(values, clip.origin)


def siglip_tensors(file: Gguf, module: str, others: Mapping[str, str]) -> gguf.Tensors:
    """SigLIP's tensors go under `module`. `others` has the names of the rest."""
    mlp = ["mlp.fc1", "mlp.fc2"]
    up = file.tensors.get("v.blk.0.ffn_up.weight")
    if up and up.shape[-1] != file.metadata.count("clip.vision.embedding_length"):
        mlp.reverse()  # As in the files that older converters published.
    layer = SIGLIP_ATTENTION | {"ln2": "layer_norm2", "ffn_up": mlp[0], "ffn_down": mlp[1]}
    ends = {stored: f"{module}.{name}" for stored, name in _SIGLIP_ENDS.items()}
    return gguf.rename(file, {**ends, **others}, layer, "v.blk", f"{module}.encoder.layers")


def nested(text: gguf.Tensors, module: str) -> gguf.Tensors:
    """Moves a language model's tensors, all but its head, under `module`."""
    return {re.sub(r"^model\b", module, name): tensor for name, tensor in text.items()}
