"""`timings`: how long a reply took, as llama-server reports it and Open WebUI shows it."""

import time
from collections.abc import Sequence

from typing_extensions import TypedDict

from shunter.generation import Choice, Generation


class Timings(TypedDict):
    """They differ from run to run. The wait for a place in the batch is not in them."""

    cache_n: int
    """The prompt's tokens that were cached. `prompt_n` counts the others."""
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    """From the first token to the last. So the two rates leave out the first."""
    predicted_per_token_ms: float
    predicted_per_second: float


def timings(generation: Generation, choice: Choice | None = None) -> Timings:
    """Of one choice, or else of all together, with each prompt counted once."""
    choices: Sequence[Choice] = [choice] if choice else generation.choices
    readers = choices[:: generation.options.n]
    now = time.monotonic()
    first = min(each.first_token_at or now for each in choices)
    last = max(each.updated or first for each in choices)
    began = min(each.latest.started or first for each in choices)
    cached = sum(each.latest.cached_tokens for each in readers)
    read = sum(len(each.prompt.tokens) for each in readers) - cached
    steps = sum(max(len(each.tokens) - 1, 0) for each in choices)
    prompt_ms, predicted_ms = round((first - began) * 1000, 3), round((last - first) * 1000, 3)
    return Timings(
        cache_n=cached,
        prompt_n=read,
        prompt_ms=prompt_ms,
        prompt_per_token_ms=_ratio(prompt_ms, read),
        prompt_per_second=_ratio(read * 1000, prompt_ms),
        predicted_n=sum(len(each.tokens) for each in choices),
        predicted_ms=predicted_ms,
        predicted_per_token_ms=_ratio(predicted_ms, steps),
        predicted_per_second=_ratio(steps * 1000, predicted_ms),
    )


def _ratio(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else 0.0
