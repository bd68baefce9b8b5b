"""Spares the router from tokenising a chat's whole history again at every turn."""

import re
import threading
from collections import OrderedDict
from contextvars import ContextVar
from itertools import pairwise

from shunter.chat import Codec
from shunter.checkpoints.vocabulary import Vocabulary

MAX_REMEMBERED_BYTES = 128 << 20
_ENTRY_BYTES, _TOKEN_BYTES = 300, 40

owner: ContextVar[str] = ContextVar("owner", default="")
"""The API key on whose behalf text is encoded. Speed must not reveal what another has sent."""


class RememberingCodec(Codec):
    """No token spans a special token's start, so text can be cut there and each part kept.

    A part keeps the special token that opens it: some tokenizers treat a text's start differently.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        added = vocabulary.tokenizer.get_added_tokens_decoder().values()
        spellings = [token.content for token in added]
        cuts = [
            re.escape(token.content)
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized)
            and not any(token.content in other[1:] for other in spellings)
        ]
        self._cut = re.compile("|".join(cuts) or "(?!)")
        self._parts: OrderedDict[tuple[str, str], list[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        if limit is not None:
            return super().encode(text, limit=limit)
        starts = [0, *(found.start() for found in self._cut.finditer(text, 1)), len(text)]
        whose, tokens = owner.get(), []
        for start, end in pairwise(starts):
            key = whose, text[start:end]
            try:
                self._parts.move_to_end(key)
                tokens += self._parts[key]
            except KeyError:
                tokens += self._learn(key)
        return tokens

    def _learn(self, key: tuple[str, str]) -> list[int]:
        tokens = super().encode(key[1])
        with self._lock:
            if self._parts.setdefault(key, tokens) is tokens:
                self._bytes += _size(key, tokens)
            while self._bytes > MAX_REMEMBERED_BYTES:
                self._bytes -= _size(*self._parts.popitem(last=False))
        return tokens


def _size(key: tuple[str, str], tokens: list[int]) -> int:
    return _ENTRY_BYTES + sum(map(len, key)) + _TOKEN_BYTES * len(tokens)
