"""llama.cpp's file format, read as the checkpoint that it was converted from."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.gguf.container import Gguf, read_gguf, shard_paths
from shunter.checkpoints.gguf.settings import find_architecture, read_config, read_generation
from shunter.checkpoints.gguf.tensors import read_tensors
from shunter.checkpoints.gguf.tokenizer import read_vocabulary

__all__ = ["Gguf", "find_models", "open_gguf", "read_gguf", "read_vocabulary", "shard_paths"]


def open_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    architecture = find_architecture(file)
    config = read_config(file, architecture)
    return Checkpoint(
        file.files[0],
        config,
        read_tensors(file, architecture, config),
        file.files,
        vocabulary=partial(read_vocabulary, file.metadata),
        generation=read_generation(file),
    )


def find_models(names: Iterable[str], label: str | None = None) -> list[str]:
    """The first file of each language model among `names`, or of those labelled as in `Q4_K_M`.

    The shortest name comes first, so that `Q4_K_M` prefers a plain file to a `UD-Q4_K_M` one.
    """
    ending = rf"(^|[-._/]){re.escape(label)}" if label else ""
    pattern = re.compile(rf"{ending}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = (
        Path(name) for name in names if pattern.search(name) and "mmproj" not in name.lower()
    )
    firsts = {shard_paths(path)[0].as_posix() for path in matches}
    return sorted(firsts, key=lambda name: (len(name), name))
