"""The text models of Mistral Small 3.1 and 3.2, and of Ministral 3."""

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Checkpoint, Config, Gguf, Weights
from shunter.models import blocks, llama
from shunter.models.blocks import gguf, ollama, rope, towers
from shunter.models.model import Model
from shunter.plan import Lookup, Op, Tensor

MODEL_TYPES = ("mistral3", "ministral3")
GGUF_ARCHITECTURES = ("mistral3",)
GGUF_ADAPTERS = dict.fromkeys(GGUF_ARCHITECTURES, gguf.Conversion(permutes=True))

MAX_SCALED_POSITIONS = 2**24

_MSCALE_ALL_DIM = "rope.scaling.yarn_log_multiplier"


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip(*ollama.BUNDLED)
    weights.skip(*towers.LLAVA_TOWER)
    weights, body = blocks.llava_text_weights(checkpoint.config, weights)
    config = blocks.text_config(checkpoint.config).with_defaults(model_type="mistral")
    if ministral := config.choice("model_type", {"mistral": False, "ministral3": True}):
        config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=262_144)
    else:
        config = config.with_defaults(max_position_embeddings=131_072)
    hidden = llama.backbone(config, body, _query_scale(config) if ministral else None)
    tied = "text_config" in checkpoint.config
    return blocks.language_model(checkpoint, weights, hidden, config, tied=tied)


def _query_scale(config: Config) -> Op | None:
    """Attention sharpens a little with each original context that a position lies past."""
    settings, context = rope.rope_settings(config), rope.context_length(config)
    if not (beta := settings.number("llama_4_scaling_beta")):
        return None
    if context > MAX_SCALED_POSITIONS:
        problem = f"and YaRN give a window of more than {MAX_SCALED_POSITIONS:,} tokens"
        raise config.error("max_position_embeddings", problem)
    # Each original context costs a logarithm, so there may not be millions of them.
    original = settings.count("original_max_position_embeddings", least=1 + context // 2**16)
    past = np.arange(context)[:, None] // original
    scales = 1 + beta * arithmetic.log_each(1 + np.arange(past.max() + 1))
    return Lookup(Tensor.of(scales[past], "query scales"), by_position=True)


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    if own.number("rope.scaling.beta_fast", 0):
        raise ollama.refusal(file, "Ministral 3's YaRN, under keys that vary with Ollama's version")
    config = gguf.decoder_config(file, "ministral3", {_MSCALE_ALL_DIM: "mscale_all_dim"})
    settings = config.values["rope_parameters"] | {
        "mscale": 1.0,  # The converter leaves it out.
        "mscale_all_dim": own.number(_MSCALE_ALL_DIM, 0),
        "llama_4_scaling_beta": own.number("attention.temperature_scale", 0),
    }
    config = config.updated(rope_parameters=settings)
    tensors = gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER, ollama.BUNDLED)
    return config, gguf.unpermute(tensors, config)
