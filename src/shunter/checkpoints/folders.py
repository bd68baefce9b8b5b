"""What a model's folder holds, told from the names of its files, wherever they are."""

from collections.abc import Collection
from fnmatch import filter as matching
from fnmatch import fnmatchcase
from pathlib import Path

from shunter.checkpoints import jld2, safetensors
from shunter.checkpoints.checkpoint import Format
from shunter.checkpoints.documents import reading
from shunter.errors import LoadError

_FORMATS = (jld2.FORMAT, safetensors.FORMAT)
_ADAPTER = "adapter_config.json"
MARKERS = " or ".join(sorted(each.marker for each in _FORMATS))


def find_format(names: Collection[str]) -> Format | None:
    return next((each for each in _FORMATS if each.marker in names), None)


def has_weights(names: Collection[str]) -> bool:
    """A config alone makes no such folder: publishers of GGUF files often add one."""
    weights = (name for name in names if name.endswith((".safetensors", ".jld2")))
    return find_format(names) is not None and any("/" not in name for name in weights)


def is_described(names: Collection[str]) -> bool:
    """Whether the folder says what it holds, which may be nothing that can be served."""
    return find_format(names) is not None or _ADAPTER in names


def documents(names: Collection[str]) -> list[str]:
    """The small files that are read. Unlike in `fnmatch`, a star stays within one folder."""
    format_ = find_format(names)
    return [
        name
        for name in names
        for pattern in (format_.documents if format_ else ())
        if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
    ]


def names_in(folder: Path) -> list[str]:
    with reading(folder):
        return [path.name for path in folder.iterdir()]


def require_format(folder: Path, names: Collection[str]) -> Format:
    format_ = find_format(names)
    if format_ is None:
        raise LoadError(f"{folder} is not a model's folder: it has no {MARKERS}, and no GGUF model")
    return format_


def refuse_adapter(folder: Path, names: Collection[str]) -> None:
    """transformers applies one that lies beside the weights. Alone, they are another model."""
    if _ADAPTER in names:
        raise LoadError(
            f"{folder / _ADAPTER} describes an adapter: serve its model, with --lora-modules "
            "NAME=PATH. If the model's weights lie beside it, serve a copy of the folder without "
            "that file"
        )


def refuse_pickles(folder: Path, names: Collection[str]) -> None:
    if (pickles := matching(names, "pytorch_model*.bin")) and not has_weights(names):
        raise LoadError(
            f"{folder / min(pickles)} is a pickle, which Shunter never opens: serve a GGUF file of "
            "the model, or the safetensors that transformers' save_pretrained() writes"
        )
