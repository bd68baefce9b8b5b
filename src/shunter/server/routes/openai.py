"""What OpenAI's two completion dialects share: request fields, the envelope and the stream."""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NotRequired, TypeVar

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from shunter.chat import ContextMetrics
from shunter.chat.unsupported import refuse_unsupported
from shunter.chat.validation import Input
from shunter.generation import Delta, GenerationOptions, Job
from shunter.server.bodies import Json
from shunter.server.replies import DONE, EventStream, event, long_event
from shunter.server.routing import Call
from shunter.server.runs import Run
from shunter.server.service import Service


class OpenAIRequest(GenerationOptions):
    model: Any = None
    """Not checked: a server has one model."""
    no_stop_trim: bool = False
    """Another name for `include_stop_str_in_output`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, Mapping):
            refuse_unsupported(body, cls.model_fields)
        return body

    def model_post_init(self, context: Any) -> None:
        self.include_stop_str_in_output |= self.no_stop_trim


class StreamOptions(Input):
    include_usage: bool = False
    """End with an event that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """Put the usage so far in every event."""


class StreamableRequest(OpenAIRequest):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


RequestT = TypeVar("RequestT", bound=StreamableRequest)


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
    context_metrics: NotRequired[ContextMetrics]
    dropped_characters: NotRequired[int]


ChoiceWriter = Callable[[Delta], Mapping[str, object]]
"""How a dialect spells a delta. A finished choice is one delta that holds everything."""


def validate_streamable(service: Service, kind: type[RequestT], body: Json) -> RequestT:
    request = service.validate(kind, body)
    if request.stream and service.profile.streams_one_choice:
        request.n = 1
    return request


def heading(service: Service, run: Run, kind: str) -> Json:
    return {
        "id": run.id,
        "object": kind,
        "created": run.created,
        "model": service.name,
        "system_fingerprint": service.generator.fingerprint,
    }


def usage_report(job: Job) -> UsageReport:
    usage = job.usage()
    return UsageReport(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptDetails(cached_tokens=usage.cached_tokens),
    )


async def whole_reply(service: Service, run: Run, kind: str, write: ChoiceWriter) -> Json:
    """Its log-probabilities are spelt out only as it is sent, which takes a `LongReply`."""
    await run.finish()
    job = run.job
    metrics = EngineMetrics(
        engine_steps=max(choice.latest.steps for choice in job.choices),
        elapsed_ms=round((time.monotonic() - run.submitted) * 1000, 2),
    )
    choices = [write(Delta(c.index, c.text, c.scores, c.finish)) for c in job.choices]
    figures = {"usage": usage_report(job), "engine_metrics": metrics, **prompt_report(job)}
    return {**heading(service, run, kind), "choices": choices, **figures}


def streamed_reply(
    service: Service,
    call: Call,
    job: Job,
    options: StreamOptions,
    kind: str,
    write: ChoiceWriter,
    openings: Sequence[Mapping[str, object]] = (),
) -> EventStream:
    """One event for each of `openings`, and then one for each token."""
    run = service.start(job, call, streamed=True)
    head = heading(service, run, kind) | ({"usage": None} if options.include_usage else {})
    unreported = prompt_report(job)

    def chunk(choice: Mapping[str, object], finishes: bool = False) -> Json:
        data = {**head, "choices": [choice], **unreported}
        unreported.clear()
        if options.continuous_usage_stats or (finishes and service.profile.always_streams_usage):
            data["usage"] = usage_report(job)
        return data

    async def spell(delta: Delta) -> bytes:
        data = chunk(write(delta), delta.finish is not None)
        # An echoed prompt brings the scores of all its tokens at once.
        return await long_event(data) if len(delta.scores) > 1 else event(data)

    async def chunks() -> AsyncIterator[bytes]:
        if openings:
            yield b"".join(event(chunk(opening)) for opening in openings)
        async for deltas in run.deltas():
            yield b"".join([await spell(delta) for delta in deltas])
        totals: Json = {**head, "choices": [], "usage": usage_report(job)}
        yield event(totals) + DONE if options.include_usage else DONE

    return EventStream(chunks(), call.gate.settings.sse_keep_alive)


def prompt_report(job: Job) -> Json:
    report: Json = {}
    if context := job.prompts[0].context:
        report["context_metrics"] = context
    return report | dropped_characters(job)


def dropped_characters(job: Job) -> Json:
    """Nothing for a vocabulary that can spell any text."""
    dropped = [p.dropped_characters for p in job.prompts if p.dropped_characters is not None]
    return {"dropped_characters": sum(dropped)} if dropped else {}
