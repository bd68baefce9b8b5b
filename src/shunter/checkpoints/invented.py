"""Checkpoints of random weights, so that a model can be measured without being downloaded."""

import itertools
import json
import math
import string
import zlib
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shunter.checkpoints.catalogue import find_entry
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.safetensors import write_safetensors
from shunter.checkpoints.sources import locate
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError
from shunter.plan import Array, DType, Tensor

_POOL_SIZE = 262_139
"""A prime, so that the rows of a matrix that repeats the pool all differ."""

_SPECIAL_TOKENS = {"eos_token": "</s>", "pad_token": "<pad>", "bos_token": "<s>"}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def random_checkpoint(source: str | Path | Mapping[str, object], seed: int = 0) -> Checkpoint:
    """A checkpoint that has whichever tensors its family asks for, in bfloat16.

    `source` is a config, the path of one, or any name of a model that has one.
    """
    config = _find_config(source)
    inventor = _Inventor(seed)
    vocabulary = partial(_invent_vocabulary, config)
    return Checkpoint(Path("random"), config, inventor.tensors, (), vocabulary, inventor=inventor)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Saves a random checkpoint as transformers would. Build its model first, to fill it."""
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


def _find_config(source: str | Path | Mapping[str, object]) -> Config:
    if isinstance(source, Mapping):
        return Config(source)
    if (entry := find_entry(str(source))) and entry.config:
        return Config(entry.config)
    path = locate(source, weights=False)
    return Config.read(path / "config.json" if path.is_dir() else path)


class _Inventor:
    """Cuts each weight from a repeating pool of noise, which is as quick as copying it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.tensors: dict[str, Tensor] = {}

    def weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("bias"):
            mean, deviation = 0.0, 0.1
        elif len(shape) == 1 and not name.endswith("weight"):
            mean, deviation = -1.5, 1.0  # A logarithm, such as that of a rate of decay.
        elif len(shape) < 2:
            mean, deviation = 1.0, 0.1
        else:
            mean, deviation = 0.0, shape[-1] ** -0.5
        start = int(self._generator(name).integers(_POOL_SIZE))

        def assemble() -> Array:
            return np.resize(np.roll(_pool(mean, deviation), start), math.prod(shape))

        return self.tensors.setdefault(name, Tensor(name, DType.BF16, shape, (), assemble))

    def table(self, name: str, shape: tuple[int, ...], below: int) -> Tensor:
        """Each row uses every index equally often, and the rows differ in every column."""
        first = self._generator(name).permutation(shape[-1])
        rows = np.arange(math.prod(shape[:-1]))[:, None]
        values = ((first + rows) % below).reshape(shape)
        return self.tensors.setdefault(name, Tensor.of(values, name))

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])


@cache
def _pool(mean: float, deviation: float) -> Array:
    noise = np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)
    return ((mean + deviation * noise).view(np.uint32) >> 16).astype(np.uint16)


def _invent_vocabulary(config: Config) -> Vocabulary:
    """Byte-level BPE whose merges spell every short run of letters, shortest first."""
    size = config.count("vocab_size")
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if size < len(tokens):
        raise LoadError(f"a random tokenizer needs a vocab_size of at least {len(tokens)}")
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
