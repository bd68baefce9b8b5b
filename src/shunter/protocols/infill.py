"""`/infill`: llama-server's route for code completion, as llama.vim and llama.vscode call it."""

import time
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from shunter.engine import Finish
from shunter.errors import unsupported
from shunter.generation import Choice, Delta, Generation, InfillRequest
from shunter.http.errors import explain
from shunter.protocols.openai.common import WireRequest
from shunter.protocols.unsupported import USUAL_SAMPLERS
from shunter.protocols.writer import Served, Writer
from shunter.sampling import Sampling
from shunter.settings import no_effect
from shunter.validation import Json

MAX_RESPONSE_FIELDS = 256


class InfillWireRequest(InfillRequest, WireRequest):
    samplers: list[str] = Field(default=[], fail_fast=True)
    """With "infill", the likeliest token is taken. Otherwise those that it leaves out are off."""
    t_max_prompt_ms: float | None = None
    """Editors always send it. It limits nothing, here or in llama-server, as the log says."""
    response_fields: list[str] = Field(default=[], max_length=MAX_RESPONSE_FIELDS, fail_fast=True)
    """Only these are returned. A name such as `timings/prompt_n` picks a field's field."""
    n_probs: Literal[0] = 0
    logprobs: None = None
    echo: Literal[False] = False

    def model_post_init(self, context: Any) -> None:
        if (self.t_max_prompt_ms or 0) > 0:
            _warn_of_prompt_time()
        if not self.samplers:
            return
        if "penalties" not in self.samplers:
            self.repeat_last_n = 0
        if "infill" in self.samplers:
            self.temperature = 0
            return
        listed = [each for each in self.samplers if each in USUAL_SAMPLERS]
        if listed != [each for each in USUAL_SAMPLERS if each in listed]:
            raise unsupported("samplers", f"their order must be {', '.join(USUAL_SAMPLERS)}")
        for sampler, field in USUAL_SAMPLERS.items():
            if sampler not in listed:
                setattr(self, field, Sampling.model_fields[field].default)


@cache
def _warn_of_prompt_time() -> None:
    no_effect("t_max_prompt_ms", "a prompt is always read whole")


class Timings(TypedDict):
    cache_n: int
    """The prompt's tokens that were cached. `prompt_n` counts the others."""
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class GenerationSettings(TypedDict):
    n_ctx: int
    n_predict: int


class InfillEvent(TypedDict):
    id: str
    index: int
    content: str
    stop: bool


class Infill(InfillEvent):
    """A choice's whole reply, or its last event, which has no content."""

    model: str
    system_fingerprint: str
    stop_type: Literal["eos", "word", "limit", "none"]
    stopping_word: str
    has_new_line: bool
    truncated: bool
    """Some of the input did not fit the window."""
    tokens_evaluated: int
    tokens_predicted: int
    tokens_cached: int
    """How much of the window is now in use."""
    generation_settings: GenerationSettings
    timings: Timings


class InfillWriter(Writer):
    id_prefix = "infill-"
    stream_ending = b""

    def __init__(self, served: Served, request: InfillWireRequest, window: int) -> None:
        super().__init__(served)
        self._request = request
        self._window = window

    def document(self, generation: Generation) -> Json | list[Json]:
        replies = [self._reply(generation, choice, choice.text) for choice in generation.choices]
        return replies if len(replies) > 1 else replies[0]

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if delta.finish:
                yield self._reply(generation, generation.choices[delta.choice], "")
            else:
                yield dict(self._event(delta.choice, delta.text))

    def empty_events(self, generation: Generation, choice: int) -> Iterator[Json]:
        yield dict(self._event(choice, ""))

    def closing(self, generation: Generation) -> Sequence[Json]:
        return ()

    def failure(self, error: Exception) -> Json:
        return dict(explain(error).body)

    def _event(self, index: int, content: str) -> InfillEvent:
        return InfillEvent(id=self.id, index=index, content=content, stop=False)

    def _reply(self, generation: Generation, choice: Choice, content: str) -> Json:
        prompt = choice.prompt
        word = choice.stop_string if choice.stop_string in self._request.stop else None
        reply: Infill = {
            **self._event(choice.index, content),
            "stop": True,
            "model": self.served.name,
            "system_fingerprint": self.served.fingerprint,
            "stop_type": "word" if word else _stop_type(choice),
            "stopping_word": word or "",
            "has_new_line": "\n" in choice.text,
            "truncated": bool(prompt.dropped_tokens),
            "tokens_evaluated": len(prompt.tokens),
            "tokens_predicted": len(choice.tokens),
            "tokens_cached": len(prompt.tokens) + len(choice.tokens[:-1]),
            "generation_settings": {"n_ctx": self._window, "n_predict": prompt.max_tokens},
            "timings": _timings(generation, choice),
        }
        return _picked(dict(reply), self._request.response_fields)


def _stop_type(choice: Choice) -> Literal["eos", "limit", "none"]:
    if choice.finish is Finish.CANCELLED:
        return "none"
    return "limit" if choice.was_cut else "eos"


def _timings(generation: Generation, choice: Choice) -> Timings:
    now, cached = time.monotonic(), choice.latest.cached_tokens
    first = generation.first_update_at or now
    read, prompt_ms = len(choice.prompt.tokens) - cached, (first - generation.submitted_at) * 1000
    written, predicted_ms = len(choice.tokens), (now - first) * 1000
    return Timings(
        cache_n=cached,
        prompt_n=read,
        prompt_ms=prompt_ms,
        prompt_per_token_ms=_ratio(prompt_ms, read),
        prompt_per_second=_ratio(read * 1000, prompt_ms),
        predicted_n=written,
        predicted_ms=predicted_ms,
        predicted_per_token_ms=_ratio(predicted_ms, written),
        predicted_per_second=_ratio(written * 1000, predicted_ms),
    )


def _ratio(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else 0.0


def _picked(reply: Json, paths: Sequence[str]) -> Json:
    """All of it, if no path is given. One that leads nowhere is left out."""
    inner = {
        f"{name}/{key}": item
        for name, value in reply.items()
        if isinstance(value, dict)
        for key, item in value.items()
    }
    fields = reply | inner
    return {path: fields[path] for path in paths if path in fields} if paths else reply
