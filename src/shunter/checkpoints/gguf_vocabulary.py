"""Rebuilds a tokenizer from the vocabulary in a GGUF file's metadata."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from shunter.checkpoints import chat_templates
from shunter.checkpoints.config import Config
from shunter.checkpoints.metaspace import MARK, mark_spaces
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError


@dataclass(frozen=True, slots=True)
class _PreTokenizer:
    """What a file leaves out of a byte-level tokenizer, and names in `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]
    """Each in turn splits the text into the pieces that merges stay within."""
    nfc: bool = False
    """Text is first normalised to NFC."""
    ignore_merges: bool = False
    """A piece that is a token is taken as it is, whatever the merges would make of it."""
    add_bos: bool = False
    """Prompts get the start token unless the file says otherwise."""


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = rf"(?:{_CASED_WORD}){_SUFFIX}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)

_PRE_TOKENIZERS = {
    # Granite's files say `refact`, for which llama.cpp splits off digits. Granite 3.1 does not.
    **dict.fromkeys(("gpt-2", "refact"), _PreTokenizer((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder"), _PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _PreTokenizer((_GPT4,), ignore_merges=True, add_bos=True),
    ),
    "dbrx": _PreTokenizer((_GPT4,)),
    "gpt-4o": _PreTokenizer((_GPT4O,), ignore_merges=True),
    "tekken": _PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_QWEN2,), nfc=True)),
    "qwen35": _PreTokenizer((_QWEN35,), nfc=True),
}

# A file has room for only a few ids, so the other tokens that end a turn are known by sight.
_END_OF_GENERATION = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<end_of_utterance>",
)
_FILLER = re.compile(r"\[PAD\d+\]")
"""What the converter calls a row of the embedding that has no token."""
_ROLES = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}

_SENTENCEPIECE_IDS = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
# Steps that no tokenizer here has, and the values that leave them out.
_NEUTRAL: dict[str, object] = {
    "tokenizer.ggml.remove_extra_whitespaces": False,
    "tokenizer.ggml.precompiled_charsmap": [],
    "tokenizer.ggml.normalizer.lowercase": False,
    "tokenizer.ggml.normalizer.strip_accents": False,
    "tokenizer.ggml.suppress_tokens": [],
}

MAX_PIECE_LENGTH = 256
"""Of a SentencePiece token. Finding its merges takes time quadratic in this."""


def read_vocabulary(metadata: Config) -> Vocabulary:
    build = metadata.choice("tokenizer.ggml.model", _MODELS)
    if build is _sentencepiece:
        metadata = metadata.with_defaults(**_SENTENCEPIECE_IDS)
    for key, neutral in _NEUTRAL.items():
        metadata.only(key, neutral)
    tokens = metadata.list_of(str, "tokenizer.ggml.tokens")
    normal = [int(TokenType.NORMAL)] * len(tokens)
    kinds = metadata.list_of(int, "tokenizer.ggml.token_type", normal)
    if len(kinds) != len(tokens):
        raise metadata.error("tokenizer.ggml.token_type", "does not have an entry for each token")
    role_ids = {
        role: metadata.count(key, least=0, most=len(tokens) - 1)
        for role in (*_ROLES, "eot", "eom")
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata
    }

    ids = {
        token: index
        for index, token in enumerate(tokens)
        if kinds[index] == TokenType.NORMAL or not _FILLER.fullmatch(token)
    }
    tokenizer, add_bos = build(metadata, ids)
    added = {
        token: AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=True)
        if TokenType.UNKNOWN <= kind <= TokenType.USER_DEFINED and token in ids
    }
    tokenizer.add_tokens(list(added.values()))
    start = role_ids.get("bos") if metadata.flag("tokenizer.ggml.add_bos_token", add_bos) else None
    end = role_ids.get("eos") if metadata.flag("tokenizer.ggml.add_eos_token", False) else None
    tokenizer.post_processor = _post_processor(tokens, start, end)

    stop_tokens = {role_ids[role] for role in ("eos", "eot", "eom") if role in role_ids}
    stop_tokens |= {ids[token] for token in _END_OF_GENERATION if token in added}
    return Vocabulary(
        tokenizer,
        _chat_template(metadata),
        {name: tokens[role_ids[role]] for role, name in _ROLES.items() if role in role_ids},
        frozenset(stop_tokens),
        chat_start=start,
    )


def _post_processor(tokens: list[str], start: int | None, end: int | None) -> TemplateProcessing:
    """Puts those of the two that there are around a raw prompt."""
    marks = [
        {"id": name, "ids": [index], "tokens": [tokens[index]]}
        for name, index in (("start", start), ("end", end))
        if index is not None
    ]
    pieces = ["start"] * (start is not None) + ["$A"] + ["end"] * (end is not None)
    return TemplateProcessing(single=pieces, special_tokens=marks)


def _chat_template(metadata: Config) -> str | None:
    key = "tokenizer.chat_template"
    named = metadata.under(key)
    templates = {name: named.text(name) for name in named.values}
    if default := metadata.text(key, ""):
        templates[chat_templates.DEFAULT] = default
    return chat_templates.combine(templates)


def _byte_level(metadata: Config, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    rule = metadata.choice("tokenizer.ggml.pre", _PRE_TOKENIZERS)
    listed = (merge.partition(" ") for merge in metadata.list_of(str, "tokenizer.ggml.merges"))
    merges = [(left, right) for left, _, right in listed]
    tokenizer = _bpe(metadata, ids, merges, ignore_merges=rule.ignore_merges)
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, rule.add_bos


def _sentencepiece(metadata: Config, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """It joins whichever neighbours make the best-scored token, so every split is a merge."""
    scores = metadata.list_of(float, "tokenizer.ggml.scores")
    if len(scores) <= max(ids.values(), default=-1):
        raise metadata.error("tokenizer.ggml.scores", "does not have an entry for each token")
    if max(map(len, ids), default=0) > MAX_PIECE_LENGTH:
        raise metadata.error("tokenizer.ggml.tokens", f"has one of over {MAX_PIECE_LENGTH} letters")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = _bpe(metadata, ids, merges, byte_fallback=True)
    prefix = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    mark_spaces(tokenizer, prefix=prefix)
    unmarking = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix:
        unmarking.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(unmarking)
    return tokenizer, True


def _bpe(
    metadata: Config, ids: dict[str, int], merges: list[tuple[str, str]], **options: Any
) -> Tokenizer:
    try:
        return Tokenizer(BPE(ids, merges, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{metadata.origin} has an invalid tokenizer: {error}") from None


_MODELS: dict[str, Callable[[Config, dict[str, int]], tuple[Tokenizer, bool]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
}
"""Each gives a tokenizer, and whether prompts get the start token by default."""
