"""The files of transformers' "slow" tokenizers, for a folder that has no `tokenizer.json`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from shunter.checkpoints import bpe
from shunter.checkpoints.config import MAX_COUNT, Config
from shunter.checkpoints.documents import MAX_DOCUMENT_BYTES, read_json, read_text, reading
from shunter.checkpoints.metaspace import Prefix
from shunter.checkpoints.pre_tokenizers import RULES, recognise
from shunter.errors import LoadError

SENTENCEPIECE, VOCABULARY, MERGES = "tokenizer.model", "vocab.json", "merges.txt"


def _with_fast(*classes: str) -> list[str]:
    return [name + ending for name in classes for ending in ("", "Fast")]


_SENTENCEPIECE_CLASSES = _with_fast("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_RULE_OF_CLASS = {
    **dict.fromkeys(_with_fast("GPT2Tokenizer", "CodeGenTokenizer"), "gpt-2"),
    **dict.fromkeys(_with_fast("GPTNeoXTokenizer"), "mpt"),
    **dict.fromkeys(_with_fast("Qwen2Tokenizer"), "qwen2"),
    **dict.fromkeys(_with_fast("Qwen3_5Tokenizer"), "qwen35"),
}


def choose_files(settings: Config, available: Collection[str]) -> list[str]:
    """Empty if neither kind is there."""
    byte_level = settings.text("tokenizer_class", "") in _RULE_OF_CLASS
    if VOCABULARY in available and (byte_level or SENTENCEPIECE not in available):
        return [VOCABULARY, MERGES]
    return [SENTENCEPIECE] if SENTENCEPIECE in available else []


def read_byte_level(folder: Path, settings: Config) -> tuple[Tokenizer, Config]:
    """Also gives the settings, with the defaults of the tokenizer's class."""
    settings.only("add_prefix_space", False)
    ids = read_json(folder / VOCABULARY)
    if not all(type(index) is int and 0 <= index <= MAX_COUNT for index in ids.values()):
        raise LoadError(f"{folder / VOCABULARY} must map tokens to ids")
    lines = map(str.strip, read_text(folder / MERGES).split("\n"))
    merges = bpe.split_merges(line for line in lines if line and not line.startswith("#version"))
    name = None if "tokenizer_class" in settings else recognise(merges)
    name = name or settings.choice("tokenizer_class", _RULE_OF_CLASS)
    tokenizer = bpe.byte_level(f"{folder / VOCABULARY}, with {MERGES},", ids, merges, RULES[name])
    roles = ("eos_token",) if name.startswith("qwen") else ("bos_token", "eos_token")
    return tokenizer, settings.with_defaults(**dict.fromkeys(roles, "<|endoftext|>"))


def read_sentencepiece(folder: Path, settings: Config) -> tuple[Tokenizer, Config]:
    """Also gives the settings, with the model's own as defaults."""
    settings.only("tokenizer_class", *_SENTENCEPIECE_CLASSES)
    path = folder / SENTENCEPIECE
    model = _read_model(path)
    trainer, normalizer, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == kinds.NORMAL}
    unknown, control, user_defined = (
        [piece.piece for piece in model.pieces if piece.type == kind]
        for kind in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    )
    prefix: Prefix = "never"
    if normalizer.add_dummy_prefix and settings.flag("add_prefix_space", True):
        # SentencePiece adds no mark after a user-defined piece, which is an added token here.
        prefix = "always" if settings.flag("legacy", not user_defined) else "first"
    tokenizer = bpe.sentencepiece(
        str(path),
        ids,
        bpe.merges_by_score(str(path), scores),
        next(iter(unknown), None),
        prefix,
        collapse=normalizer.remove_extra_whitespaces,
    )
    tokenizer.add_special_tokens(unknown + control)
    tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in user_defined])
    roles = {"bos": trainer.bos_piece, "eos": trainer.eos_piece, "unk": trainer.unk_piece}
    defaults = {f"{role}_token": piece for role, piece in roles.items() if piece in ids}
    return tokenizer, settings.with_defaults(add_bos_token=True, **defaults)


def _read_model(path: Path) -> Any:
    """A `ModelProto` that uses nothing that we lack."""
    # Few models need these, and start-up should not wait for them.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    with reading(path), path.open("rb") as file:
        content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise LoadError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MB")
    if content.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is a Git LFS pointer, so run `git lfs pull`")
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        model = ModelProto()
    # Protobuf gives bytes for a string that is not UTF-8. The normaliser is stored last.
    spellings = {piece.piece for piece in model.pieces if type(piece.piece) is str}
    if len(spellings) < len(model.pieces) or not model.HasField("normalizer_spec"):
        raise LoadError(f"{path} is damaged, or is not a SentencePiece model")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    kind = trainer.ModelType.Name(trainer.model_type)
    unsupported = {
        f"is a {kind} model, not BPE": kind != "BPE",
        f"normalises text by the rule {normalizer.name!r:.60}": normalizer.precompiled_charsmap,
        "puts spaces at the ends of words": trainer.treat_whitespace_as_suffix,
        "does not mark spaces": not normalizer.escape_whitespaces,
    }
    for problem, present in unsupported.items():
        if present:
            raise LoadError(f"{path} {problem}, so Shunter needs the model's tokenizer.json")
    return model
