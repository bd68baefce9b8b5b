"""The folders that julia-slm's training code writes: JLD2 weights and a TOML config."""

import tomllib
from functools import partial
from pathlib import Path

from shunter.checkpoints.checkpoint import Checkpoint, Format
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import read_text
from shunter.checkpoints.jld2_vocabulary import count_tokens, read_vocabulary
from shunter.errors import LoadError


def _open(folder: Path) -> Checkpoint:
    from shunter.checkpoints.jld2_tree import read_parameters  # Only this format needs h5py.

    model = _read_config(folder / "config.toml").section("model")
    values = {**model.values, "model_type": "julia-slm", "vocab_size": count_tokens(folder)}
    tensors = read_parameters(folder / "final.jld2")
    embedding = tensors.get("tok_emb.weight")
    return Checkpoint(
        folder,
        Config(values, model.origin, model.prefix),
        tensors,
        files=FORMAT.files(folder),
        vocabulary=partial(read_vocabulary, folder, embedding.shape[0] if embedding else None),
    )


def _read_config(path: Path) -> Config:
    try:
        return Config(tomllib.loads(read_text(path)), path.name)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid TOML: {error}") from None


FORMAT = Format(
    marker="config.toml",
    documents=("config.toml", "vocab.json", "merges.txt"),
    required=lambda *_: ["vocab.json", "final.jld2"],
    open=_open,
    vocabulary=read_vocabulary,
)
