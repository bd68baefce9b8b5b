"""`/completion`, and `/infill`, which llama.vim and llama.vscode call. They reply alike."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from shunter.chat.inputs import UNLIMITED
from shunter.engine import Finish
from shunter.generation import Choice, Delta, Generation, InfillRequest, RawRequest
from shunter.http.errors import explain
from shunter.protocols.llama_server.timings import Timings, timings
from shunter.protocols.openai.common import WireRequest
from shunter.protocols.writer import Served, Writer
from shunter.settings import no_effect
from shunter.validation import Json

MAX_RESPONSE_FIELDS = 256


class LlamaRequest(WireRequest):
    """With "infill" among its `samplers`, the likeliest token is taken."""

    takes_infill_sampler = True

    response_fields: list[str] = Field(default=[], max_length=MAX_RESPONSE_FIELDS, fail_fast=True)
    """Only these are returned. A name such as `timings/prompt_n` picks a field's field."""
    timings_per_token: bool = False
    """Put the `timings` so far in every event, and not only in the last."""
    n_probs: Literal[0] = 0
    logprobs: None = None
    echo: Literal[False] = False


class LlamaCompletionRequest(RawRequest, LlamaRequest):
    usual_limit = UNLIMITED
    can_only_read = True


class InfillWireRequest(InfillRequest, LlamaRequest):
    t_max_prompt_ms: float | None = None
    """Editors always send it. It limits nothing, here or in llama-server, as the log says."""

    def model_post_init(self, context: Any) -> None:
        if (self.t_max_prompt_ms or 0) > 0:
            _warn_of_prompt_time()


@cache
def _warn_of_prompt_time() -> None:
    no_effect("t_max_prompt_ms", "a prompt is always read whole")


class GenerationSettings(TypedDict):
    n_ctx: int
    n_predict: int


class LlamaEvent(TypedDict):
    id: str
    index: int
    content: str
    stop: bool
    timings: NotRequired[Timings]


class LlamaCompletion(LlamaEvent):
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


class PickedFields(TypedDict, extra_items=Any):  # type: ignore[call-arg]
    """With `response_fields`: only those, each under its name."""


LlamaReply = LlamaCompletion | PickedFields


class LlamaWriter(Writer):
    id_prefix = "cmpl-"
    stream_ending = b""

    def __init__(self, served: Served, request: LlamaRequest, window: int) -> None:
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
                event = dict(self._event(delta.choice, delta.text))
                if self._request.timings_per_token:
                    event["timings"] = timings(generation, generation.choices[delta.choice])
                yield event

    def empty_events(self, generation: Generation, choice: int) -> Iterator[Json]:
        yield dict(self._event(choice, ""))

    def closing(self, generation: Generation) -> Sequence[Json]:
        return ()

    def failure(self, error: Exception) -> Json:
        return dict(explain(error).body)

    def _event(self, index: int, content: str) -> LlamaEvent:
        return LlamaEvent(id=self.id, index=index, content=content, stop=False)

    def _reply(self, generation: Generation, choice: Choice, content: str) -> Json:
        prompt = choice.prompt
        word = choice.stop_string if choice.stop_string in self._request.stop else None
        reply: LlamaCompletion = {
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
            "timings": timings(generation, choice),
        }
        return _picked(dict(reply), self._request.response_fields)


def _stop_type(choice: Choice) -> Literal["eos", "limit", "none"]:
    if choice.finish is Finish.CANCELLED:
        return "none"
    return "limit" if choice.was_cut else "eos"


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
