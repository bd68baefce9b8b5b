"""Tells from their names which GGUF files are models, which one is meant, and its projector."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from shunter.checkpoints.gguf_file import shard_paths

# Four bits first, then the nearest above, then the nearest below.
_DEFAULT_LABELS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K", "Q4_K_S", "MXFP4", "MXFP4_MOE", "IQ4_XS", "IQ4_NL", "Q4_0"),
    *("Q4_1", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "Q3_K_XL", "Q3_K_L", "Q3_K_M"),
    *("BF16", "F16", "FP16"),
)
# A projector is small, and its errors reach every token of an image.
_PROJECTOR_LABELS = ("F16", "BF16", "Q8_0", "F32")

_QUANTISATION = r"(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)"
_WORDS = (r"eagle\d", r"dflash\d?", "dspark", "vocoder", "projector", "draft(er)?", "lora|adapter")
# Within a name, `MTP` and `imatrix` describe whole models.
_PREFIXES = ("imatrix", "mtp", "vocab", "tokenizer", "audio(de|en)coder", *_WORDS)
# Each marks a sidecar only beside a file that it does not mark: where every file has the word, it
# is part of the model's name. So the words that are least likely to be in one come first.
_SIDECAR_MARKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"^(?!.*\b{_QUANTISATION}\b).*[-._](imatrix|mtp)\.gguf$|\.imatrix\.gguf$",
        *(rf"(^|/)(ggml-)?({word})[-._/]" for word in _PREFIXES),
        *(rf"[-._]({word})[-._]" for word in _WORDS),
    )
]
_NOT_THE_MODELS_NAME = re.compile(
    rf"\b(mmproj|model|ggml|gguf|UD|i1|\d{{5}}-of-\d{{5}}|{_QUANTISATION})\b|[\W_]", re.IGNORECASE
)


def is_gguf(name: str) -> bool:
    """macOS leaves a hidden file of the same ending beside each one that it copies."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def first_shard(name: str) -> str:
    return shard_paths(Path(name))[0].as_posix()


def find_models(names: Iterable[str]) -> list[str]:
    """The first file of each language model among `names`, with the best default first."""
    models = [name for name in _first_shards(names) if "mmproj" not in name.lower()]
    for mark in _SIDECAR_MARKS:
        models = [name for name in models if not mark.search(name)] or models
    return _by_preference(models, _DEFAULT_LABELS)


def find_projectors(names: Iterable[str]) -> list[str]:
    """The best default comes first."""
    projectors = [name for name in _first_shards(names) if "mmproj" in name.lower()]
    return _by_preference(projectors, _PROJECTOR_LABELS)


def labelled(names: Sequence[str], label: str) -> list[str]:
    """Those with a label such as `Q4_K_M`, or of that whole name, in their order."""
    # A model's own name can hold the label of what it was made from, as in `qat-q4_0-Q8_0`.
    pattern = rf"(^|[-._/]){re.escape(label)}([-./](?!(.*\b)?{_QUANTISATION}\b)|$)"
    return [name for name in names if re.search(pattern, name, re.IGNORECASE)]


def label_of(name: str) -> str | None:
    """The last word that names a quantisation, with Unsloth's `UD-` if it has that."""
    labels = re.findall(rf"\b(?:UD-)?{_QUANTISATION}\b", name, re.IGNORECASE)
    return labels[-1] if labels else None


def projectors_for(model: str, projectors: Sequence[str]) -> list[str]:
    """The precisions of the one projector that lies nearest. None if it could be another's."""
    for folder in PurePosixPath(model).parents:
        beside = [name for name in projectors if PurePosixPath(name).parent == folder]
        if len(set(map(_bare_name, beside))) > 1:
            return [name for name in beside if _bare_name(name) == _bare_name(model)]
        if beside:
            return beside
    return []


def _first_shards(names: Iterable[str]) -> set[str]:
    return {first_shard(name) for name in names if is_gguf(name)}


def _by_preference(names: Collection[str], labels: Sequence[str]) -> list[str]:
    """Within a label the shortest name comes first: a plain file before a `UD-` or `MTP` one."""
    ordered = sorted(names, key=lambda name: (len(name), name))
    preferred = [name for label in labels for name in labelled(ordered, label)]
    return list(dict.fromkeys(preferred + sorted(ordered, key=_bits, reverse=True)))


def _bits(name: str) -> int:
    """As its label gives them. F32 and a name without a label have 0, and so come last."""
    return max(map(int, re.findall(r"(?:\b[IT]?Q|FP)([1-8])(?!\d)", name, re.I)), default=0)


def _bare_name(name: str) -> str:
    return _NOT_THE_MODELS_NAME.sub("", PurePosixPath(name).name).lower()
