"""The parts that families share. Tensor names and config keys are those of transformers."""

from shunter.models.blocks.attention import SelfAttention, attention_windows, sliding_window
from shunter.models.blocks.decoder import embed, language_model, layer_types, layers
from shunter.models.blocks.dense import (
    RmsNorm,
    gated_mlp,
    linear,
    mlp_activation,
    split_linear,
    take_fused_mlp,
    take_mlp,
)
from shunter.models.blocks.moe import SparseMoe, fused_experts, separate_experts
from shunter.models.blocks.recurrent import decay_rate, short_conv
from shunter.models.blocks.rope import rope_angles
from shunter.models.blocks.towers import llava_text_weights, text_config

__all__ = [
    "RmsNorm",
    "SelfAttention",
    "SparseMoe",
    "attention_windows",
    "decay_rate",
    "embed",
    "fused_experts",
    "gated_mlp",
    "language_model",
    "layer_types",
    "layers",
    "linear",
    "llava_text_weights",
    "mlp_activation",
    "rope_angles",
    "separate_experts",
    "short_conv",
    "sliding_window",
    "split_linear",
    "take_fused_mlp",
    "take_mlp",
    "text_config",
]
