"""Model families: each turns a checkpoint into a plan.

A family is a module of this package with two names in it:

    MODEL_TYPES   the values of `model_type` that it serves
    build         (Checkpoint, Weights) -> Model
"""

from shunter.models.families import build_model, load_model
from shunter.models.model import Model

__all__ = ["Model", "build_model", "load_model"]
