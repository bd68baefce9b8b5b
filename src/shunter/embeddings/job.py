"""One call's sequences, all checked before any of them runs."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shunter.backends.step import Readout
from shunter.chat import Tokenizer
from shunter.choices import Pooling
from shunter.embeddings.inputs import PooledInput
from shunter.embeddings.pooling import pool
from shunter.engine import Request
from shunter.errors import RequestError
from shunter.plan import Array, Floats


@dataclass(slots=True)
class Job:
    pooling: Sequence[Pooling]
    finish: Callable[[Sequence[Floats]], Array]
    """From what `pool` made of each request, to a vector or a score for each."""
    scope: bytes
    most_tokens: int | None
    """In all of its sequences together."""
    skipped: int = 0
    """Tokens of a prompt that is not pooled."""
    requests: list[Request] = field(default_factory=list)
    tokens: int = 0
    truncated: int = 0
    """How many sequences were cut."""

    def add(self, tokens: Sequence[int], *, cut: bool, second_text: int | None = None) -> None:
        self.tokens += len(tokens)
        self.truncated += cut
        if self.most_tokens and self.tokens > self.most_tokens:
            raise RequestError(
                f"The request has more than {self.most_tokens:,} tokens: send fewer texts"
            )
        # What comes before the last token can then be cached, in a causal model.
        first = len(tokens) - 1 if set(self.pooling) == {Pooling.LAST} else 0
        self.requests.append(
            Request(
                array("i", tokens),
                max_tokens=0,
                scope=self.scope,
                readout=Readout.HIDDEN,
                readout_from=first,
                second_text=second_text,
            )
        )

    def pool(self, request: Request, rows: Floats) -> Floats:
        return pool(self.pooling, rows, self.skipped)


@dataclass(frozen=True, slots=True)
class Room:
    """How long a sequence may be, and what happens to a longer one."""

    tokens: int
    cuts: bool

    @staticmethod
    def of(request: PooledInput, window: int) -> "Room":
        asked = request.truncate_prompt_tokens
        tokens = min(asked, window) if asked and asked > 0 else window
        return Room(tokens, request.truncate or asked is not None)

    def read(self, tokenizer: Tokenizer, text: str, least: int = 0) -> list[int]:
        """It stops beyond the room, and beyond the `least` number of tokens."""
        if self.cuts:
            return tokenizer.encode_start(text, max(self.tokens, least))
        return tokenizer.encode(text, limit=self.tokens)

    def beside(self, fixed: int, text: int, param: str) -> int:
        """How many of a text's tokens are kept, beside some that cannot go."""
        if fixed + text <= self.tokens:
            return text
        if not self.cuts:
            raise RequestError(
                f"The text is longer than this model's window of {self.tokens:,} tokens: split it, "
                'or add "truncate": true to have its end cut off',
                param=param,
                code="context_length_exceeded",
            )
        if fixed >= self.tokens:
            raise RequestError(
                f"{self.tokens:,} tokens leave no room for any of the text",
                param=param,
                code="context_length_exceeded",
            )
        return self.tokens - fixed
