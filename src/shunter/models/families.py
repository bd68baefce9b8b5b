"""Finds the family that serves a checkpoint."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator

from shunter.checkpoints import Checkpoint, Config, LoadReport, Weights
from shunter.models.model import Model

Builder = Callable[[Checkpoint, Weights], Model]


def build_model(checkpoint: Checkpoint) -> Model:
    return load_model(checkpoint)[0]


def load_model(checkpoint: Checkpoint) -> tuple[Model, LoadReport]:
    """The model, and what became of each tensor. Large weights are still unread."""
    weights = Weights.of(checkpoint)
    model = _find_builder(checkpoint.config)(checkpoint, weights)
    return model, weights.finish()


def _find_builder(config: Config) -> Builder:
    # A config without a `model_type` may still name its class, which a family may list too.
    classes = config.list_of(str, "architectures", [])
    wanted = config.text("model_type", classes[0] if classes else None)
    known = []
    for model_type, build in _builders():
        if model_type == wanted or model_type in classes:
            return build
        known.append(model_type)
    supported = ", ".join(sorted(name for name in known if name.islower()))  # Not the classes.
    raise config.error("model_type", f"is {wanted!r}; Shunter supports only {supported}")


def _builders() -> Iterator[tuple[str, Builder]]:
    for found in pkgutil.iter_modules(sys.modules[__package__].__path__):
        module = importlib.import_module(f"{__package__}.{found.name}")
        for model_type in getattr(module, "MODEL_TYPES", ()):
            yield model_type, module.build
