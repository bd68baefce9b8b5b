"""Checkpoints of dummy weights, so that a model can be measured without being downloaded."""

import itertools
import string
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shunter.checkpoints.catalogue import find_entry
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.dummy_weights import DummyWeights
from shunter.checkpoints.sources import locate
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

_SPECIAL_TOKENS = {"eos_token": "</s>", "pad_token": "<pad>", "bos_token": "<s>"}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def dummy_checkpoint(source: str | Path | Mapping[str, object], seed: int = 0) -> Checkpoint:
    """A checkpoint that has whichever tensors its family asks for, in bfloat16.

    `source` is a config, the path of one, or any name of a model that has one.
    """
    config, weights = _find_config(source), DummyWeights(seed)
    vocabulary = partial(_vocabulary, config)
    return Checkpoint(Path("dummy"), config, weights.tensors, (), vocabulary, dummy_weights=weights)


def _find_config(source: str | Path | Mapping[str, object]) -> Config:
    if isinstance(source, Mapping):
        return Config(source)
    if (entry := find_entry(str(source))) and entry.config:
        return Config(entry.config)
    path = locate(source, weights=False)
    if path.suffix == ".gguf":
        raise LoadError(f"dummy weights are made from a config.json, and {source} is a GGUF model")
    return Config.read(path / "config.json" if path.is_dir() else path)


def _vocabulary(config: Config) -> Vocabulary:
    """Byte-level BPE whose merges spell every short run of letters, shortest first."""
    text = config.section("text_config") if "text_config" in config else config
    size = text.count("vocab_size")
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if size < len(tokens):
        raise LoadError(f"a dummy tokenizer needs a vocab_size of at least {len(tokens)}")
    letters = string.ascii_lowercase
    runs = (
        "".join(run)
        for length in itertools.count(1)
        for run in itertools.product("Ġ" + letters, *[letters] * length)
    )
    words = list(itertools.islice(runs, size - len(tokens)))
    ids = {token: index for index, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS.values()))
    return Vocabulary(tokenizer, _TEMPLATE, _SPECIAL_TOKENS, frozenset({0}))
