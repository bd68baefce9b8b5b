"""A part of the state as tokens, and the words that those tokens stand for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from shunter.decisions.rejection import TooLong
from shunter.decisions.words import find_words
from shunter.plan import Array

MAX_CHARACTERS = 1_000_000
"""Of one text. The tokenizer needs about 200 bytes for each, and no window holds nearly as many."""


class StatePart:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text = text
        # Unlike `encode`, this releases the GIL.
        (encoding,) = tokenizer.encode_batch([text[:MAX_CHARACTERS]], add_special_tokens=False)
        self.tokens: list[int] = encoding.ids
        self._encoding = encoding

    @property
    def whole(self) -> bool:
        """Whether the tokens cover all of the text."""
        return len(self.text) <= MAX_CHARACTERS

    def require_whole(self) -> None:
        """For a reader that would go past a cut."""
        if not self.whole:
            message = f"a part that is read whole may have at most {MAX_CHARACTERS:,} characters"
            raise TooLong(message, "state")

    @property
    def words(self) -> Array:
        """The start and end of each word that has a token."""
        return self._aligned[0]

    @property
    def first_tokens(self) -> Array:
        """For each word, the token whose hidden state speaks for it. They never decrease."""
        return self._aligned[1]

    def words_in(self, tokens: range) -> slice:
        return slice(*np.searchsorted(self.first_tokens, (tokens.start, tokens.stop)))

    def excerpt(self, tokens: range) -> Sequence[int]:
        return self.tokens[tokens.start : tokens.stop]

    @cached_property
    def _aligned(self) -> tuple[Array, Array]:
        self.require_whole()
        words = np.array(list(find_words(self.text)), np.int64).reshape(-1, 2)
        starts, ends = np.array(self._encoding.offsets, np.int64).reshape(-1, 2).T
        (visible,) = np.nonzero(starts < ends)
        found = np.searchsorted(np.maximum.accumulate(ends[visible]), words[:, 0], side="right")
        words, first = words[found < len(visible)], visible[found[found < len(visible)]]
        overlaps = starts[first] < words[:, 1]
        return words[overlaps], first[overlaps]


StateParts = dict[str, StatePart]
"""By role."""
