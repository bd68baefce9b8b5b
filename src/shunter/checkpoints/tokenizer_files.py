"""The vocabulary of a folder that transformers wrote."""

from collections.abc import Collection
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from shunter.checkpoints import chat_templates
from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import read_text
from shunter.checkpoints.metaspace import doubles_marks, mark_spaces
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *chat_templates.NAMES,
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def required(folder: Path, published: Collection[str]) -> list[str]:
    return ["tokenizer.json"]


def read_vocabulary(folder: Path) -> Vocabulary:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    _add_listed_tokens(tokenizer, settings.section("added_tokens_decoder"))
    special_tokens = _special_tokens(Config.read(folder / "special_tokens_map.json", optional=True))
    special_tokens |= _special_tokens(settings)

    generation = folder / "generation_config.json"
    stop_tokens = _end_tokens(Config.read(generation, optional=True))
    end = tokenizer.token_to_id(special_tokens.get("eos_token", ""))
    if end is not None:
        stop_tokens.add(end)
    if not (stop_tokens and generation.exists()):
        config = Config.read(folder / "config.json", optional=True)
        listed = _end_tokens(config) or _end_tokens(config.section("text_config"))
        # A config that nobody updated can name what this tokenizer starts a text with.
        stop_tokens |= listed - {tokenizer.token_to_id(special_tokens.get("bos_token", ""))}
    template = chat_templates.read_template(folder)
    return Vocabulary(tokenizer, template, special_tokens, frozenset(stop_tokens))


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{path} is not a valid tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if doubles_marks(tokenizer):
        mark_spaces(tokenizer, prefix=True)
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, listed: Config) -> None:
    """Publishers add tokens to the tokenizer's config and leave `tokenizer.json` as it was."""
    # The keys are ids, in which a shorter one is a smaller one.
    for key in sorted(listed.values, key=lambda key: (len(key), key)):
        entry = listed.section(key)
        content = entry.text("content")
        if tokenizer.token_to_id(content) is not None:
            continue
        flags = {name: entry.flag(name) for name in _TOKEN_FLAGS if name in entry}
        tokenizer.add_tokens([AddedToken(content, **flags)])
        if str(tokenizer.token_to_id(content)) != key:
            raise listed.error(key, f"is {content!r}, which cannot have that id in tokenizer.json")


def _special_tokens(settings: Config) -> dict[str, str]:
    """Each is a string, or an object with the string as its `content`."""
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.values.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str)}


def _end_tokens(config: Config) -> set[int]:
    if isinstance(config.values.get("eos_token_id"), int):
        return {config.count("eos_token_id", least=0)}
    return set(config.list_of(int, "eos_token_id", []))
