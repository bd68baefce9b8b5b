"""Everything that could make a request harm a step is refused before it is queued."""

from collections.abc import Collection

from shunter.backends.limits import Limits
from shunter.backends.step import Readout
from shunter.engine.request import Request
from shunter.errors import RequestError

MAX_TOKENS = 1 << 30
"""Keeps every index of a sequence within 32 bits."""


def validate(request: Request, limits: Limits, vocab_size: int, generates: bool) -> None:
    length = len(request.prompt)
    if not length:
        raise RequestError("The prompt has no tokens.", param="prompt")
    _check_ids(request.prompt, vocab_size, "prompt")
    _check_ids(request.stop_tokens, vocab_size, "stop_token_ids")
    _check_range(request.max_tokens, 0, MAX_TOKENS, "max_tokens")
    _check_range(request.min_tokens, 0, MAX_TOKENS, "min_tokens")
    _check_ids(request.sampling.logit_bias, vocab_size, "logit_bias")

    reads_prompt = request.score_prompt or request.readout is not Readout.TOKENS
    needed = length + request.max_tokens
    if limits.slides:
        needed = length if reads_prompt else 0
    if needed > limits.context:
        raise RequestError(
            f"This model's maximum context length is {limits.context} tokens, but the prompt has "
            f"{length} and up to {request.max_tokens} more were asked for.",
            param="prompt",
            code="context_length_exceeded",
        )

    if request.readout is not Readout.HIDDEN and not generates:
        raise RequestError("This model does not generate text.")
    if request.readout is not Readout.TOKENS:
        _check_range(request.max_tokens, 0, 0, "max_tokens")
        _check_range(request.readout_from, 0, length - 1, "readout_from")
    elif request.score_prompt and request.sampling.logprobs is None:
        raise RequestError("Scoring the prompt needs logprobs.", param="logprobs")
    if any(span.start < 0 or span.stop > length for item in request.media for span in item.spans):
        raise RequestError("An image lies outside the prompt.", param="prompt")


def _check_ids(ids: Collection[int], vocab_size: int, name: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocab_size):
        message = f"{name} has a token id outside this model's range, 0 to {vocab_size - 1}."
        raise RequestError(message, param=name)


def _check_range(value: int, low: int, high: int, name: str) -> None:
    if not low <= value <= high:
        raise RequestError(f"{name} must be from {low} to {high}.", param=name)
