"""Finds the text model in a release that has towers for other media beside it."""

import logging

from shunter.checkpoints import Config, Weights

log = logging.getLogger(__name__)


def text_config(config: Config) -> Config:
    """That of a release without towers is the whole."""
    if "text_config" not in config:
        return config
    for key in "rope_scaling", "rope_parameters":
        if key in config:
            log.warning("%s has no effect: RoPE is set in text_config", key)
    return config.section("text_config")


def llava_text_weights(config: Config, weights: Weights) -> tuple[Weights, Weights]:
    """Where the head is, and where the layers are, in a family that is laid out like LLaVA."""
    weights.skip("*vision_tower.*", "*multi_modal_projector.*")
    if "model.language_model.embed_tokens.weight" in weights:  # As transformers holds them.
        return weights, weights / "model.language_model"
    if "text_config" in config:
        weights /= "language_model"
    return weights, weights / "model"
