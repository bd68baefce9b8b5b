"""`/tokenize`, when its text is `content`."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from shunter.chat import Prompter
from shunter.chat.inputs import TokenId
from shunter.chat.pieces import TokenPieces
from shunter.validation import Input

MAX_PARTS = 65_536


class TokenizeContent(Input):
    model: str | None = None
    content: str | Annotated[list[str | TokenId], Field(max_length=MAX_PARTS, fail_fast=True)]
    """A text, or texts and token ids that follow one another."""
    add_special: bool = False
    """Whether the first text gets the start and end tokens that a raw prompt would."""
    parse_special: bool = True
    """With false, the spelling of a special token is plain text."""
    with_pieces: bool = False

    def tokens(self, prompter: Prompter) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(
            [self.content] if isinstance(self.content, str) else self.content
        ):
            if isinstance(part, int):
                tokens.append(part)
            else:
                text = part if self.parse_special else prompter.tokenizer.escape(part)
                tokens += prompter.tokenize_text(text, self.add_special and not index)
        return tokens


class Piece(TypedDict):
    id: int
    piece: str | list[int]
    """Its bytes, if they are only part of a character."""


def pieces(tokens: list[int], spellings: TokenPieces) -> Iterator[Piece]:
    for token in tokens:
        try:
            yield Piece(id=token, piece=spellings[token].decode())
        except UnicodeDecodeError:
            yield Piece(id=token, piece=list(spellings[token]))
