"""`/v1/completions`: raw prompts, never shortened."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import TypedDict

from shunter.chat import Caller, RawInput
from shunter.chat.spelling import Spellings
from shunter.engine import Finish
from shunter.generation import Delta, Job, Score
from shunter.generation.options import TopCount
from shunter.server.bodies import Json, digest
from shunter.server.replies import LongReply
from shunter.server.routes import openai
from shunter.server.routing import Call, Reply, Router
from shunter.server.runs import Run
from shunter.server.service import Service

router = Router[Service]()


class RawRequest(RawInput, openai.OpenAIRequest):
    n_probs: TopCount = 0
    """Unless it is 0, the same as `logprobs`."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.logprobs = self.n_probs or self.logprobs


class CompletionRequest(RawRequest, openai.StreamableRequest):
    pass


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float] | None]
    text_offset: Iterable[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Finish | None


class Completion(openai.Envelope):
    choices: list[TextChoice]


@router.post(
    "/v1/completions", body=CompletionRequest, reply=Completion, events=Completion, works=True
)
async def complete(service: Service, call: Call) -> Reply:
    """Continues one or more prompts."""

    def prepare(body: Json) -> tuple[CompletionRequest, Job]:
        request = openai.validate_streamable(service, CompletionRequest, body)
        return request, prepare_raw(service, request, call.caller)

    request, job = await digest(call.body, prepare)
    if request.stream:
        options, write = request.stream_options, text_writer(service)
        return openai.streamed_reply(service, call, job, options, "text_completion", write)
    return LongReply(await raw_reply(service, service.start(job, call)))


def prepare_raw(service: Service, request: RawRequest, caller: Caller) -> Job:
    return service.generator.prepare(service.prompter.raw(request, caller), request)


async def raw_reply(service: Service, run: Run) -> Json:
    return await openai.whole_reply(service, run, "text_completion", text_writer(service))


def text_writer(service: Service) -> openai.ChoiceWriter:
    spellings = service.generator.spellings

    def write(delta: Delta) -> TextChoice:
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": _logprobs(delta.scores, spellings) if delta.scores else None,
            "finish_reason": delta.finish,
        }

    return write


def _logprobs(scores: Sequence[Score], spellings: Spellings) -> TextLogprobs:
    return TextLogprobs(
        tokens=(spellings.label(score.token) for score in scores),
        token_logprobs=(score.logprob for score in scores),
        top_logprobs=(_alternatives(score, spellings) for score in scores),
        text_offset=(score.offset for score in scores),
    )


def _alternatives(score: Score, spellings: Spellings) -> dict[str, float] | None:
    """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier shows."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for token, logprob in (*score.top, (score.token, score.logprob)):
        alternatives.setdefault(spellings.label(token), logprob)
    return alternatives
