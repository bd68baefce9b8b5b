"""The text models of Mistral Small 3.1 and 3.2, and of Ministral 3."""

import logging
from dataclasses import replace

from shunter.checkpoints import Checkpoint, Gguf, Weights
from shunter.models import blocks, llama
from shunter.models.blocks import gguf, ollama
from shunter.models.model import Model

log = logging.getLogger(__name__)

MODEL_TYPES = ("mistral3", "ministral3")
GGUF_ARCHITECTURES = ("mistral3",)

_MSCALE_ALL_DIM = "rope.scaling.yarn_log_multiplier"


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.skip("vision_tower.*", "multi_modal_projector.*", *ollama.BUNDLED)
    config, nested = checkpoint.config, "text_config" in checkpoint.config
    if nested:
        config, weights = config.section("text_config"), weights / "language_model"
    ministral = config.choice("model_type", {"mistral": False, "ministral3": True})
    config = config.with_defaults(rms_norm_eps=1e-5) if ministral else config
    hidden = llama.backbone(config, weights / "model")
    model = blocks.language_model(checkpoint, weights, hidden, config, tied=nested)
    rope = config.section(config.spelling("rope_scaling", "rope_parameters"))
    if not (ministral and rope.number("llama_4_scaling_beta")):
        return model
    # Ministral 3 scales each query by its position. Within the original context the scale is 1.
    context = rope.count("original_max_position_embeddings")
    log.warning("Shunter serves only the first %d positions of this model", context)
    return replace(model, context_length=context)


def from_gguf(file: Gguf) -> gguf.Restored:
    own = file.hyperparameters
    if own.number("rope.scaling.beta_fast", 0):
        raise ollama.refusal(file, "Ministral 3's YaRN, under keys that vary with Ollama's version")
    config = gguf.decoder_config(file, "ministral3", {_MSCALE_ALL_DIM: "mscale_all_dim"})
    rope = config.values["rope_parameters"] | {
        "mscale": 1.0,  # The converter leaves it out.
        "mscale_all_dim": own.number(_MSCALE_ALL_DIM, 0),
        "llama_4_scaling_beta": own.number("attention.temperature_scale", 0),
    }
    config = config.updated(rope_parameters=rope)
    tensors = gguf.decoder_tensors(file, config, gguf.LLAMA_LAYER, ollama.BUNDLED)
    return config, gguf.unpermute(tensors, config)
