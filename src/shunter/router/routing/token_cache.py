"""Spares the router from tokenising a chat's whole history again at every turn."""

import re
import threading
from array import array
from collections import OrderedDict
from contextvars import ContextVar
from hashlib import blake2b
from itertools import chain, pairwise

from shunter.chat import Tokenizer
from shunter.checkpoints.vocabulary import Vocabulary

MAX_CACHED_TOKENS = 1 << 23
_ENTRY_OVERHEAD_TOKENS = 64

current_scope: ContextVar[bytes] = ContextVar("current_scope", default=b"")
"""The cache scope on whose behalf text is encoded. Speed must not reveal what another has sent."""


class CachingTokenizer(Tokenizer):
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
        self._parts: OrderedDict[bytes, array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        starts = chain([0], (found.start() for found in self._cut.finditer(text, 1)), [len(text)])
        tokens = array("i")
        for start, end in pairwise(starts):
            tokens += self._encode_part(text[start:end], limit)
            if limit is not None and len(tokens) > limit:
                break
        return tokens.tolist()

    def _encode_part(self, part: str, limit: int | None) -> "array[int]":
        key = blake2b(current_scope.get() + part.encode(), digest_size=16).digest()
        with self._lock:
            if key in self._parts:
                self._parts.move_to_end(key)
                return self._parts[key]
        tokens = array("i", super().encode(part, limit=limit))
        if limit is not None and len(tokens) > limit:
            return tokens  # They may not be all of the part's.
        with self._lock:
            if self._parts.setdefault(key, tokens) is tokens:
                self._size += len(tokens) + _ENTRY_OVERHEAD_TOKENS
            while self._size > MAX_CACHED_TOKENS:
                self._size -= len(self._parts.popitem(last=False)[1]) + _ENTRY_OVERHEAD_TOKENS
        return tokens
