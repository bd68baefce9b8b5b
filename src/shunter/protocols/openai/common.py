"""What OpenAI's two completion dialects share: request fields, the envelope and the stream."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NotRequired, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from shunter.chat import ContextMetrics
from shunter.errors import unsupported
from shunter.generation import Delta, Generation, GenerationOptions, TypedRequest
from shunter.http.errors import explain
from shunter.protocols.llama_server.samplers import Samplers, switched_off
from shunter.protocols.llama_server.timings import Timings, timings
from shunter.protocols.unsupported import refuse_unsupported
from shunter.protocols.writer import ProgressReport, Served, Writer, dropped_characters
from shunter.validation import Input, Json


class WireRequest(GenerationOptions):
    """What a generation request has in every dialect."""

    stream: bool = False
    return_progress: bool = False
    """A stream tells how far the prompt has been read, in `prompt_progress`."""
    samplers: Samplers = Field(default=[])
    """llama-server's names or letters, in its default order. Those that are left out are off."""

    takes_infill_sampler: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, Mapping):
            refuse_unsupported(body, cls.model_fields)
        return body

    @model_validator(mode="after")
    def _apply_samplers(self) -> Self:
        if "infill" in self.samplers and not self.takes_infill_sampler:
            raise unsupported("samplers", "infill is only for /infill and /completion")
        for name, value in switched_off(self.samplers).items() if self.samplers else ():
            setattr(self, name, value)
        return self

    @property
    def typed(self) -> TypedRequest:
        """Those of OpenAI's completions and of llama-server are typed requests already."""
        assert isinstance(self, TypedRequest)
        return self


class StreamOptions(Input):
    include_usage: bool = False
    """End with an event that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """Put the usage so far in every event."""


class OpenAIRequest(WireRequest):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    timings_per_token: bool = False
    """Put the `timings` so far in every event, and not only in the last."""


class PromptDetails(TypedDict):
    cached_tokens: int


class UsageReport(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class EngineMetrics(TypedDict):
    engine_steps: int
    elapsed_ms: float


class Envelope(TypedDict):
    """What surrounds the choices. A stream says what became of the prompt in its first event."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[UsageReport | None]
    engine_metrics: NotRequired[EngineMetrics]
    timings: NotRequired[Timings]
    context_metrics: NotRequired[ContextMetrics]
    dropped_characters: NotRequired[int]
    prompt_progress: NotRequired[ProgressReport]


class OpenAIWriter(Writer):
    """A stream has an event for each delta. A document has one delta for each choice, with it all.

    Log-probabilities are iterators, which are spelt out only as they are sent.
    """

    id_prefix = "chatcmpl-"
    document_type: ClassVar[str]
    event_type: ClassVar[str]

    def __init__(self, served: Served, request: OpenAIRequest) -> None:
        super().__init__(served)
        self._options = request.stream_options
        self._times_all = request.timings_per_token
        self._began = False
        self._event_heading = self.heading(self.event_type)

    @abstractmethod
    def whole_choice(self, generation: Generation, delta: Delta) -> Mapping[str, object]: ...

    def streamed_choice(self, generation: Generation, delta: Delta) -> Mapping[str, object]:
        return self.whole_choice(generation, delta)

    def document(self, generation: Generation) -> Json:
        deltas = (Delta(c.index, c.text, c.scores, c.finish) for c in generation.choices)
        metrics = EngineMetrics(
            engine_steps=max(choice.latest.steps for choice in generation.choices),
            elapsed_ms=round((time.monotonic() - generation.submitted_at) * 1000, 2),
        )
        return {
            **self.heading(self.document_type),
            "choices": [self.whole_choice(generation, delta) for delta in deltas],
            "usage": usage_report(generation),
            "engine_metrics": metrics,
            "timings": timings(generation),
            **prompt_report(generation),
        }

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            choice = self.streamed_choice(generation, delta)
            event = self.event(generation, choice, finishes=delta.finish is not None)
            if self._times_all or (delta.finish and not self._options.include_usage):
                event["timings"] = timings(generation, generation.choices[delta.choice])
            yield event

    def empty_events(self, generation: Generation, choice: int) -> Iterator[Json]:
        yield self._event_heading | {
            "choices": [self.streamed_choice(generation, Delta(choice, ""))]
        }

    def closing(self, generation: Generation) -> Iterator[Json]:
        if self._options.include_usage:
            totals = {"usage": usage_report(generation), "timings": timings(generation)}
            yield self._event_heading | {"choices": [], **totals}

    def failure(self, error: Exception) -> Json:
        return dict(explain(error).body)

    def heading(self, type_: str) -> Json:
        return {
            "id": self.id,
            "object": type_,
            "created": self.created,
            "model": self.served.name,
            "system_fingerprint": self.served.fingerprint,
        }

    def event(
        self, generation: Generation, choice: Mapping[str, object], *, finishes: bool = False
    ) -> Json:
        event = self._event_heading | {"choices": [choice]}
        if not self._began:
            self._began = True
            event |= prompt_report(generation)
        if self._options.continuous_usage_stats or (finishes and self.served.final_usage):
            event["usage"] = usage_report(generation)
        elif self._options.include_usage:
            event["usage"] = None
        return event


def usage_report(generation: Generation) -> UsageReport:
    usage = generation.usage()
    return UsageReport(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptDetails(cached_tokens=usage.cached_tokens),
    )


def prompt_report(generation: Generation) -> Json:
    context = generation.prompts[0].context
    return ({"context_metrics": context} if context else {}) | dropped_characters(generation)
