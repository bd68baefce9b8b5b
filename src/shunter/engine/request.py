"""What goes into the engine and what comes out."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from shunter.backends.step import LoadedAdapter, Logprobs, Readout, TokenMask
from shunter.plan import Array, Floats
from shunter.sampling import Sampling


class Constraint(Protocol):
    """Limits what may come next, as a grammar does. Its methods are never called concurrently."""

    def mask(self) -> TokenMask:
        """The tokens allowed now. An exception fails the request."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Media:
    """Input, such as an image, whose encoded rows replace placeholder tokens of a prompt."""

    digest: bytes
    """Identifies the rows. It is part of the prefix cache's keys."""
    spans: Sequence[range]
    """The prompt positions that take the rows, in order."""
    encode: Callable[[], Generator[None, None, Floats]]
    """Run by the engine, unless the spans are cached. Other sequences step at every yield."""
    columns: int = 1
    """The rows of each span are lines of this many, for a model whose positions have axes."""


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """One sequence to continue, or to read. A call for `n` choices is `n` of these."""

    prompt: Sequence[int]
    max_tokens: int
    """0 only reads the prompt."""
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    choice: int = 0
    """Requests that differ only in this draw independently."""
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    """Stop tokens cannot be drawn until this many others have been."""
    scope: bytes = b""
    """Only requests of one scope share cached prefixes."""
    adapter: LoadedAdapter | None = None
    """Prefixes are shared only among adapters of one digest, too."""
    constraint: Constraint | None = None
    media: Sequence[Media] = ()
    score_prompt: bool = False
    """Report log-probabilities for the prompt too, from its second token."""
    readout: Readout = Readout.TOKENS
    """Logits or hidden states of the prompt can be asked for instead, with `max_tokens` 0."""
    readout_from: int = 0
    """The first position whose logits or hidden state is wanted. Earlier ones may be cached."""
    second_text: int | None = None
    """Where a pair's second text begins, for an encoder with token types. No cache key has it."""
    branches: Sequence[int] = ()
    """After how many tokens later prompts are expected to differ, in order.

    The first is what other conversations share. They decide what stays cached, and no result.
    """


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"


@dataclass(slots=True)
class Update:
    """News of one request. Every accepted request gets exactly one with `finish` set, last."""

    request: Request
    tokens: Sequence[int] = ()
    """Newly generated, a stop token included. Speculation can bring several at once."""
    logprobs: Sequence[Logprobs] = ()
    """One for each of `tokens`, if asked for."""
    routes: Array | None = None
    """In a model with experts, those of the token before each of `tokens`: `[token, layer, k]`."""
    prompt_logprobs: Sequence[Logprobs] = ()
    """All of them, in the first update."""
    rows: Floats | None = None
    """All the logits or hidden states asked for, in the only update."""
    cached_tokens: int = 0
    """How much of the prompt came from the prefix cache."""
    started: float = 0.0
    """When the request left the queue, by `time.monotonic`; 0 if it never did."""
    steps: int = 0
    """The steps that it has taken part in."""
    finish: Finish | None = None
    error: str | None = None
    """Any tokens drawn before the fault came in an earlier update."""


class PromptProgress(NamedTuple):
    total: int
    cached: int
    processed: int
    """The cached tokens included."""
    seconds: float
    """Since the request left the queue."""


Listener = Callable[[Update], None]
"""Called on the engine's thread between steps, so it should only hand the update over."""
ProgressListener = Callable[[Request, PromptProgress], None]
"""Called likewise, when a request leaves the queue and after each chunk of its prompt."""
