"""`/v1/chat/completions`: conversations, fitted into the window by the rolling context."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from shunter.chat import ChatInput
from shunter.chat.spelling import Spellings
from shunter.engine import Finish
from shunter.generation import Delta, Job, Score
from shunter.generation.options import TopCount
from shunter.server.bodies import Json, digest
from shunter.server.routes import openai
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service

router = Router[Service]()


def _count_of_alternatives(logprobs: object) -> object:
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class ChatRequest(ChatInput, openai.StreamableRequest):
    logprobs: Annotated[
        TopCount | None,
        BeforeValidator(_count_of_alternatives, json_schema_input_type=bool | TopCount | None),
    ] = None
    """True, or the number of alternatives to report."""
    top_logprobs: TopCount = 0
    echo: Literal[False] = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.logprobs = self.top_logprobs or self.logprobs


class TokenLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChunkChoice(TypedDict):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatCompletion(openai.Envelope):
    choices: list[ChatChoice]


class ChatChunk(openai.Envelope):
    choices: list[ChunkChoice]


@router.post(
    "/v1/chat/completions", body=ChatRequest, reply=ChatCompletion, events=ChatChunk, works=True
)
async def chat(service: Service, call: Call) -> Reply:
    """Answers a conversation. One that is too long is shortened, as `context_metrics` reports."""

    def prepare(body: Json) -> tuple[ChatRequest, Job]:
        request = openai.validate_streamable(service, ChatRequest, body)
        prompt = service.prompter.chat(request, call.caller)
        return request, service.generator.prepare([prompt], request)

    request, job = await digest(call.body, prepare)
    spellings = service.generator.spellings
    if not request.stream:
        run = service.start(job, call)
        return await openai.whole_reply(service, run, "chat.completion", partial(_whole, spellings))
    openings = [_opening(choice.index) for choice in job.choices]
    options, write = request.stream_options, partial(_chunk, spellings)
    return openai.streamed_reply(
        service, call, job, options, "chat.completion.chunk", write, openings
    )


def _whole(spellings: Spellings, delta: Delta) -> ChatChoice:
    return {
        "index": delta.choice,
        "message": {"role": "assistant", "content": delta.text},
        "logprobs": _logprobs(delta.scores, spellings),
        "finish_reason": delta.finish,
    }


def _opening(index: int) -> ChunkChoice:
    return {
        "index": index,
        "delta": {"role": "assistant", "content": ""},
        "logprobs": None,
        "finish_reason": None,
    }


def _chunk(spellings: Spellings, delta: Delta) -> ChunkChoice:
    return {
        "index": delta.choice,
        "delta": {} if delta.finish else {"content": delta.text},
        "logprobs": _logprobs(delta.scores, spellings),
        "finish_reason": delta.finish,
    }


def _logprobs(scores: Sequence[Score], spellings: Spellings) -> ChatLogprobs | None:
    if not scores:
        return None

    def entry(token: int, logprob: float | None) -> TokenLogprob:
        return {
            "token": spellings.label(token),
            "logprob": logprob,
            "bytes": list(spellings[token]),
        }

    return {
        "content": [
            {**entry(score.token, score.logprob), "top_logprobs": [entry(*e) for e in score.top]}
            for score in scores
        ]
    }
