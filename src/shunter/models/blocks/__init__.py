"""The parts that families share. Tensor names and config keys are those of transformers."""

from shunter.models.blocks.attention import SelfAttention, attention_windows
from shunter.models.blocks.decoder import embed, language_model, layers
from shunter.models.blocks.dense import RmsNorm, gated_mlp, linear, mlp_activation, take_mlp
from shunter.models.blocks.rope import rope_angles

__all__ = [
    "RmsNorm",
    "SelfAttention",
    "attention_windows",
    "embed",
    "gated_mlp",
    "language_model",
    "layers",
    "linear",
    "mlp_activation",
    "rope_angles",
    "take_mlp",
]
