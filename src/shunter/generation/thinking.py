"""Closes a thought that has used up its budget of tokens."""

from collections.abc import Sequence

import numpy as np

from shunter.backends.step import TokenMask
from shunter.chat import Detokenizer
from shunter.chat.markup import ReplyForm, ReplyParser
from shunter.chat.pieces import TokenPieces
from shunter.engine.request import Constraint


class ThinkingBudget:
    """A constraint that then dictates the thought's end, and otherwise leaves it to the grammar."""

    def __init__(
        self,
        budget: int,
        ending: Sequence[int],
        form: ReplyForm,
        token_pieces: TokenPieces,
        grammar: Constraint | None,
        vocab_size: int,
    ) -> None:
        self._left = budget
        self._ending = ending
        self._owed: list[int] = []
        self._grammar = grammar
        self._anything = np.full(-(-vocab_size // 32), -1, np.int32)
        self._detokenizer = Detokenizer(token_pieces, markers=form.marker_tokens)
        self._parser = ReplyParser(form)

    def mask(self) -> TokenMask:
        if not self._owed:
            return self._grammar.mask() if self._grammar else self._anything
        word, bit = divmod(self._owed[0], 32)
        words = np.zeros(len(self._anything), np.uint32)
        words[word] = 1 << bit
        return words.view(np.int32)

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)
        self._parser.push(self._detokenizer.push(token))
        if self._owed:
            del self._owed[0]
        elif self._parser.is_reasoning:
            self._left -= 1
            # The ending must not split a character, or a tag that the model has begun itself.
            if self._left <= 0 and not (self._detokenizer.is_holding or self._parser.is_holding):
                self._owed = list(self._ending)
