"""Saves dummy models, for the tests and the benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path

from shunter.checkpoints import Checkpoint
from shunter.plan import Tensor


def write_safetensors(path: Path, tensors: Sequence[Tensor]) -> None:
    """Unlike the library's writer, it holds one tensor in memory at a time."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        entries[tensor.name] = {
            "dtype": tensor.dtype.name,
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            tensor.read().tofile(file)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Saves a dummy checkpoint as transformers would. Build its model first, to fill it."""
    if not checkpoint.tensors:
        raise ValueError("no model has been built from this checkpoint, so it has no tensors")
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = checkpoint.vocabulary()
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": vocabulary.chat_template,
        "unk_token": None,  # Or transformers adds one past the end of the vocabulary.
        **vocabulary.special_tokens,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "config.json").write_text(json.dumps(checkpoint.config.values, indent=2))
    write_safetensors(folder / "model.safetensors", list(checkpoint.tensors.values()))
