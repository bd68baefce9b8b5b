"""The vocabulary of a folder that transformers wrote."""

import logging
from collections.abc import Collection
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, normalizers

from shunter.checkpoints import bpe, chat_templates, pipeline, slow_tokenizers
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import read_text
from shunter.checkpoints.encoder_vocabularies import mark_words
from shunter.checkpoints.metaspace import MARK, doubles_marks, mark_spaces
from shunter.checkpoints.pre_tokenizers import RULES
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

log = logging.getLogger(__name__)

_FAST, _SETTINGS, _ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
NAMES = (_FAST, _SETTINGS, "special_tokens_map.json", *chat_templates.NAMES)
_SLOW = (slow_tokenizers.SENTENCEPIECE, slow_tokenizers.VOCABULARY, _ADDED)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def required(folder: Path, published: Collection[str]) -> list[str]:
    """The files to read the tokenizer from, given those that could still be fetched."""
    available = [name for name in (_FAST, *_SLOW) if name in published or (folder / name).exists()]
    if _FAST in available:
        return [_FAST]
    settings = Config.read(folder / _SETTINGS, optional=True)
    names = slow_tokenizers.choose_files(settings, available)
    if names and _ADDED in available and "added_tokens_decoder" not in settings:
        names.append(_ADDED)
    return names or [_FAST]


def read_vocabulary(folder: Path) -> Vocabulary:
    settings = Config.read(folder / _SETTINGS, optional=True)
    token_map = Config.read(folder / "special_tokens_map.json", optional=True)
    if (names := required(folder, ())) == [_FAST]:
        tokenizer = _read_fast(folder / _FAST)
        if settings.text("tokenizer_class", "").removesuffix("Fast") == "XLMRobertaTokenizer":
            mark_words(tokenizer)  # Many of its files make a token of white space at the end.
        listed = settings.section("added_tokens_decoder")
        # Publishers add tokens to the tokenizer's config and leave `tokenizer.json` as it was.
        for key, content in _entries(listed):
            if tokenizer.token_to_id(content) is None:
                _add_token(tokenizer, listed, key)
    else:
        mapped = {key: value for key, value in token_map.values.items() if "_token" in key}
        tokenizer, settings = _read_slow(folder, names, settings.with_defaults(**mapped))
    special_tokens = _special_tokens(token_map) | _special_tokens(settings)

    generation = folder / "generation_config.json"
    stop_tokens = _end_tokens(Config.read(generation, optional=True))
    end = tokenizer.token_to_id(special_tokens.get("eos_token", ""))
    if end is not None:
        stop_tokens.add(end)
    if (folder / pipeline.MODULES).exists():
        _as_embedder(tokenizer, folder, end if settings.flag("add_eos_token", False) else None)
    if not (stop_tokens and generation.exists()):
        config = Config.read(folder / "config.json", optional=True)
        ends = _end_tokens(config) or _end_tokens(config.section("text_config"))
        # A config that nobody updated can name what this tokenizer starts a text with.
        stop_tokens |= ends - {tokenizer.token_to_id(special_tokens.get("bos_token", ""))}
    template = chat_templates.read_template(folder)
    return Vocabulary(tokenizer, template, special_tokens, frozenset(stop_tokens))


def _read_fast(path: Path) -> Tokenizer:
    if not path.exists():
        raise LoadError(f"{path} is missing, and so are {' and '.join(_SLOW[:2])}")
    text = read_text(path)
    with bpe.refusing(f"{path} is not a valid tokenizer"):
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if doubles_marks(tokenizer):
        mark_spaces(tokenizer, "always")
    if _is_misconverted_tekken(tokenizer):
        tokenizer.pre_tokenizer = RULES["tekken"].pre_tokenizer
    return tokenizer


def _as_embedder(tokenizer: Tokenizer, folder: Path, end: int | None) -> None:
    """Applies two settings of a sentence-transformers folder that its `tokenizer.json` lacks.

    e5-mistral's vector is that of the `end` token, which only its tokenizer's config asks for.
    """
    if Config.read(folder / pipeline.TRANSFORMER, optional=True).flag("do_lower_case", False):
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    if end is not None and not any((probe := tokenizer.encode("a")).special_tokens_mask[-1:]):
        start = probe.ids[0] if any(probe.special_tokens_mask) else None
        bpe.frame_prompts(tokenizer, start, end)


def _is_misconverted_tekken(tokenizer: Tokenizer) -> bool:
    """transformers' converter once gave Mistral's vocabulary GPT-4's rule, which groups digits."""
    if [tokenizer.token_to_id(token) for token in ("[INST]", "<SPECIAL_999>")] != [3, 999]:
        return False
    return (
        bool(tokenizer.pre_tokenizer) and len(tokenizer.pre_tokenizer.pre_tokenize_str("12")) == 1
    )


def _read_slow(folder: Path, names: list[str], settings: Config) -> tuple[Tokenizer, Config]:
    """These files leave added tokens, and the frame of a prompt, to the settings."""
    if slow_tokenizers.SENTENCEPIECE in names:
        tokenizer, settings = slow_tokenizers.read_sentencepiece(folder, settings)
    else:
        tokenizer, settings = slow_tokenizers.read_byte_level(folder, settings)
    listed = settings.section("added_tokens_decoder")
    if _ADDED in names:
        ids = Config.read(folder / _ADDED)
        entries = {str(ids.count(token, least=0)): {"content": token} for token in ids.values}
        listed = Config(entries, _ADDED)
    roles = _special_tokens(settings)
    named = {*roles.values(), *_extra_special_tokens(settings)}
    tokenizer.add_special_tokens([t for t in named if tokenizer.token_to_id(t) is not None])
    for key, content in _entries(listed):
        special = content in named or listed.section(key).flag("special", False)
        normalized = MARK in content and not special  # It is the normaliser that marks spaces.
        _add_token(tokenizer, listed, key, special=special, normalized=normalized)
    # transformers would number these afresh, which need not give the ids that the model learnt.
    if absent := [t for t in _extra_special_tokens(settings) if tokenizer.token_to_id(t) is None]:
        log.warning("The special token %r is plain text, as no file gives it an id", absent[0])
    start, end = (
        tokenizer.token_to_id(roles.get(role, "")) if settings.flag(f"add_{role}", False) else None
        for role in ("bos_token", "eos_token")
    )
    bpe.frame_prompts(tokenizer, start, end)
    return tokenizer, settings


def _entries(listed: Config) -> list[tuple[str, str]]:
    """Each added token's id and spelling, in order. A shorter id is a smaller one."""
    keys = sorted(listed.values, key=lambda key: (len(key), key))
    return [(key, listed.section(key).text("content")) for key in keys]


def _add_token(tokenizer: Tokenizer, listed: Config, key: str, **overrides: bool) -> None:
    entry = listed.section(key).updated(**overrides)
    content = entry.text("content")
    flags = {name: entry.flag(name) for name in _TOKEN_FLAGS if name in entry}
    tokenizer.add_tokens([AddedToken(content, **flags)])
    if str(tokenizer.token_to_id(content)) != key:
        raise listed.error(key, f"is {content!r}, which cannot have that id")


def _special_tokens(settings: Config) -> dict[str, str]:
    named = ((name, value) for name, value in settings.values.items() if name.endswith("_token"))
    return {name: text for name, value in named if (text := _spelling(value)) is not None}


def _extra_special_tokens(settings: Config) -> list[str]:
    """Those with no role, in a list or under names of the publisher's choice."""
    entries: list[object] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := settings.values.get(key), list | dict):
            entries += listed.values() if isinstance(listed, dict) else listed
    return [text for entry in entries if (text := _spelling(entry))]


def _spelling(token: object) -> str | None:
    """A token is a string, or an object with the string as its `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _end_tokens(config: Config) -> set[int]:
    if isinstance(config.values.get("eos_token_id"), int):
        return {config.count("eos_token_id", least=0)}
    return set(config.list_of(int, "eos_token_id", []))
