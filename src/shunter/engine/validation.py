"""Everything that could make a request harm a step is refused before it is queued."""

from collections.abc import Collection

from shunter.backends.limits import Limits
from shunter.backends.step import Readout
from shunter.engine.request import Request
from shunter.errors import RequestError
from shunter.plan import Plan

MAX_TOKENS = 1 << 30
"""Keeps every index of a sequence within 32 bits."""


def validate(request: Request, limits: Limits, plan: Plan) -> None:
    length, vocab_size = len(request.prompt), plan.vocab_size
    if not length:
        raise RequestError("The prompt has no tokens.", param="prompt")
    check_ids(request.prompt, vocab_size, "prompt")
    check_ids(request.stop_tokens, vocab_size, "stop_token_ids")
    _check_range(request.max_tokens, 0, MAX_TOKENS, "max_tokens")
    _check_range(request.min_tokens, 0, MAX_TOKENS, "min_tokens")
    check_ids(request.sampling.logit_bias, vocab_size, "logit_bias")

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

    if request.readout is not Readout.HIDDEN and plan.head is None:
        raise RequestError("This model does not generate text.")
    if request.readout is not Readout.TOKENS:
        _check_range(request.max_tokens, 0, 0, "max_tokens")
        _check_range(request.readout_from, 0, length - 1, "readout_from")
    elif request.score_prompt and request.sampling.logprobs is None:
        raise RequestError("Scoring the prompt needs logprobs.", param="logprobs")
    for span in (span for item in request.media for span in item.spans):
        if span.start < 0 or span.stop > length:
            raise RequestError("An image lies outside the prompt.", param="prompt")
        if plan.bidirectional_images and len(span) > limits.rows:
            raise RequestError("An image has more tokens than a step.", param="prompt")


def check_ids(ids: Collection[int], vocab_size: int, name: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocab_size):
        message = f"{name} has a token id outside this model's range, 0 to {vocab_size - 1}."
        raise RequestError(message, param=name)


def _check_range(value: int, low: int, high: int, name: str) -> None:
    if not low <= value <= high:
        raise RequestError(f"{name} must be from {low} to {high}.", param=name)
