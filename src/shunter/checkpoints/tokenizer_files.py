"""The vocabulary of a folder that transformers wrote."""

from pathlib import Path

from tokenizers import Tokenizer

from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import read_text
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

_TEMPLATES = ("chat_template.jinja", "chat_template.j2", "template.jinja")
NAMES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *_TEMPLATES)


def read_vocabulary(folder: Path) -> Vocabulary:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    special_tokens = _special_tokens(Config.read(folder / "special_tokens_map.json", optional=True))
    special_tokens |= _special_tokens(settings)

    stop_tokens = _end_tokens(Config.read(folder / "generation_config.json", optional=True))
    end = tokenizer.token_to_id(special_tokens.get("eos_token", ""))
    if end is not None:
        stop_tokens.add(end)
    if not stop_tokens:
        stop_tokens = _end_tokens(Config.read(folder / "config.json"))
    template = _chat_template(folder, settings)
    return Vocabulary(tokenizer, template, special_tokens, frozenset(stop_tokens))


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise LoadError(f"{path} is not a valid tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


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


def _chat_template(folder: Path, settings: Config) -> str | None:
    for name in _TEMPLATES:
        if (folder / name).exists():
            return read_text(folder / name)
    if isinstance(settings.values.get("chat_template"), list):
        for entry in settings.list_of(dict, "chat_template"):
            if entry.get("name") == "default":
                return Config(entry, settings.origin, "chat_template.").text("template")
        return None
    return settings.text("chat_template", "") or None
