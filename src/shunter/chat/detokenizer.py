"""Tokens to text, one at a time."""

import codecs
from collections.abc import Collection

from shunter.chat.pieces import TokenPieces

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Does constant work per token, and holds a character back until its last byte has come."""

    def __init__(
        self,
        token_pieces: TokenPieces,
        *,
        opens_text: bool = False,
        skip_special_tokens: bool = True,
        markers: Collection[str] = (),
    ) -> None:
        """The special tokens among `markers` are never skipped."""
        self._token_pieces = token_pieces
        self._skipped = token_pieces.special if skip_special_tokens else {}
        self._markers = markers
        self._opens_text = opens_text
        self._utf8 = _Utf8Decoder("replace")

    @property
    def is_holding(self) -> bool:
        """Part of a character has come."""
        return bool(self._utf8.getstate()[0])

    def push(self, token: int) -> str:
        if token in self._skipped and self._skipped[token] not in self._markers:
            return ""
        if self._opens_text:
            self._opens_text = False
            return self._utf8.decode(self._token_pieces.opening(token))
        return self._utf8.decode(self._token_pieces[token])

    def flush(self) -> str:
        """U+FFFD if the text ended inside a character."""
        return self._utf8.decode(b"", final=True)
