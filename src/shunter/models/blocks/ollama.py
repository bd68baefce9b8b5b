"""What families share in reading files from Ollama's converter, which differs from llama.cpp's."""

from shunter.checkpoints import Gguf
from shunter.errors import LoadError

BUNDLED = ("v.*", "mm.*", "mtp.*")
"""It keeps the vision tower, the projector and multi-token prediction in the model's own file."""


def wrote(file: Gguf) -> bool:
    """It signs nothing. But it names no model, and it scores the tokens of every vocabulary."""
    return "general.name" not in file.metadata and "tokenizer.ggml.scores" in file.metadata


def refusal(file: Gguf, fault: str) -> LoadError:
    return LoadError(
        f"{file.files[0]} is in a layout of Ollama's that Shunter does not read: {fault}. "
        "Use the model's safetensors, or a GGUF file from llama.cpp's converter"
    )
