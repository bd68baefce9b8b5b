"""Opens GGUF files as checkpoints. What their keys and tensors mean is left to each family."""

from dataclasses import replace
from functools import partial

from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.gguf_file import Gguf
from shunter.checkpoints.gguf_vocabulary import read_vocabulary
from shunter.errors import LoadError

# The keys under `general.sampling`, to those of `generation_config.json`.
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    **{key: key for key in ("top_k", "top_p", "min_p", "mirostat", "xtc_probability")},
}


def open_gguf(file: Gguf) -> Checkpoint:
    path, metadata = file.files[0], file.metadata
    if metadata.text("general.type", "model") == "imatrix":
        raise LoadError(f"{path} is an importance matrix for quantising a model, and not a model")
    if metadata.text("general.architecture") == "clip":
        raise LoadError(f"{path} is a vision projector: pass it as --mmproj, with a model")
    if metadata.text("general.type", "model") == "adapter":
        raise LoadError(f"{path} is an adapter: serve its model, with --lora-modules NAME=PATH")
    vocabulary = partial(read_vocabulary, metadata)
    generation = _read_generation(metadata.under("general.sampling").renamed(_SAMPLING))
    if suppressed := metadata.list_of(int, "tokenizer.ggml.suppress_tokens", []):
        generation = generation.updated(suppress_tokens=suppressed)
    return Checkpoint(path, Config(), file.tensors, file.files, vocabulary, generation, gguf=file)


def with_mmproj(model: Checkpoint, mmproj: Gguf | None) -> Checkpoint:
    if mmproj is None:
        return model
    if mmproj.metadata.text("general.architecture") != "clip":
        raise LoadError(f"{mmproj.files[0]} is not a vision projector")
    if not model.gguf:
        raise LoadError(f"--mmproj goes with a GGUF model, and {model.path} is not one")
    return replace(model, files=[*model.files, *mmproj.files], mmproj=mmproj)


def with_gains(file: Gguf) -> Gguf:
    """Folds in each `.scale` that multiplies a whole matrix, or each one of a stack, as in NVFP4.

    An `.input_scale` is for kernels that round activations to four bits, which ours do not.
    """
    tensors = {name: t for name, t in file.tensors.items() if not name.endswith(".input_scale")}
    for name, weight in file.tensors.items():
        scale = tensors.get(beside := name.removesuffix(".weight") + ".scale")
        if scale and len(weight.shape) > 1 and scale.shape in ((1,), weight.shape[:-2]):
            tensors[name] = replace(weight, gains=tuple(tensors.pop(beside).floats().tolist()))
    return replace(file, tensors=tensors)


def _read_generation(sampling: Config) -> Config:
    # Stored as float32: 0.7 should not come back as 0.699999988.
    values = {key: round(sampling.number(key), 6) for key in sampling.values}
    if "top_k" in values:
        values["top_k"] = int(values["top_k"])
    return sampling.updated(**values)
