"""Finds the family that serves a checkpoint."""

import importlib
import pkgutil
import sys
from dataclasses import replace
from types import ModuleType

from shunter.checkpoints import Checkpoint, Config, Gguf, LoadReport, Weights
from shunter.checkpoints.gguf import with_gains
from shunter.errors import LoadError
from shunter.models.blocks import pooled
from shunter.models.blocks.mmproj import TYPE_KEYS
from shunter.models.model import Model, Pooled
from shunter.plan import Drafter, Plan


def build_model(checkpoint: Checkpoint) -> Model:
    return load_model(checkpoint)[0]


def load_model(checkpoint: Checkpoint) -> tuple[Model, LoadReport]:
    """The model, and what became of each tensor. Large weights are still unread."""
    if checkpoint.gguf:
        checkpoint = _from_gguf(checkpoint, checkpoint.gguf)
    weights = Weights.of(checkpoint)
    model: Model = find_family(checkpoint.config).build(checkpoint, weights)
    if pooled.is_wanted(checkpoint) and not isinstance(model.task, Pooled):
        raise LoadError(
            f"Shunter cannot {pooled.task_of(checkpoint)} with this family of models. "
            "If this one also writes text, serve it with --task generate"
        )
    return model, weights.finish(checkpoint.config)


def load_drafter(checkpoint: Checkpoint, target: Plan) -> Drafter | None:
    """The drafting layer that a checkpoint holds for `target`: its own, or another model's."""
    if file := checkpoint.gguf:
        if not _has_drafter(file):
            return None
        checkpoint = _from_gguf(replace(checkpoint, mmproj=None), file)
    family = declared("DRAFTER_TYPES").get(checkpoint.config.text("model_type", ""))
    return family.build_drafter(checkpoint, target) if family else None


def is_only_drafter(checkpoint: Checkpoint) -> bool:
    """Whether it is a drafting layer that was published apart, and no model in itself."""
    config = checkpoint.config
    if file := checkpoint.gguf:
        if _has_drafter(file) and not any(name.startswith("blk.0.") for name in file.tensors):
            return True
        config = _from_gguf(checkpoint, file).config
    drafters = declared("DRAFTER_TYPES").keys() - declared("MODEL_TYPES").keys()
    return config.text("model_type", "") in drafters


def _has_drafter(file: Gguf) -> bool:
    return file.hyperparameters.count("nextn_predict_layers", 0, least=0) > 0


def _from_gguf(checkpoint: Checkpoint, file: Gguf) -> Checkpoint:
    # Most projectors are of a kind that is not built, and trying one should cost nothing.
    vision = _find_projector_family(checkpoint.mmproj) if checkpoint.mmproj else None
    family = file.metadata.choice("general.architecture", declared("GGUF_ARCHITECTURES"))
    config, tensors = family.from_gguf(with_gains(file))
    if vision:
        config, tensors = vision.from_mmproj(checkpoint.mmproj, config, tensors)
    return replace(checkpoint, config=config, tensors=tensors)


def _find_projector_family(mmproj: Gguf) -> ModuleType:
    key = mmproj.metadata.spelling(*TYPE_KEYS)
    return mmproj.metadata.choice(key, declared("GGUF_PROJECTORS"))


def find_family(config: Config) -> ModuleType:
    # A config without a `model_type` may still name its class, which a family may list too.
    classes = config.list_of(str, "architectures", [])
    wanted = config.text("model_type", classes[0] if classes else None)
    families = declared("MODEL_TYPES")
    if found := next((name for name in (wanted, *classes) if name in families), None):
        return families[found]
    supported = ", ".join(sorted(name for name in families if name.islower()))  # Not the classes.
    raise config.error("model_type", f"is {wanted!r}; Shunter supports only {supported}")


def declared(declaration: str) -> dict[str, ModuleType]:
    """Each name that a module of this package lists under `declaration`, and that module."""
    found = pkgutil.iter_modules(sys.modules[__package__].__path__)
    modules = (importlib.import_module(f"{__package__}.{each.name}") for each in found)
    return {name: module for module in modules for name in getattr(module, declaration, ())}
