"""`/v1/chat/completions`: conversations, fitted into the window by the rolling context."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from shunter.chat import ChatInput
from shunter.chat.markup import Kind
from shunter.chat.spelling import Spellings
from shunter.engine import Finish
from shunter.generation import Choice, Delta, Job, Score
from shunter.generation.options import TopCount
from shunter.server.bodies import Json, parse_json
from shunter.server.conversations import work_on_chat
from shunter.server.intake import MAX_CHAT_BYTES
from shunter.server.replies import LongReply
from shunter.server.routes import openai
from shunter.server.routing import Call, Reply, Router
from shunter.server.runs import new_id
from shunter.server.service import Service
from shunter.vision import Image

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


RequestT = TypeVar("RequestT", bound=ChatRequest)
FinishReason = Finish | Literal["tool_calls"]


class TokenLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[ChosenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ReplyCall(TypedDict):
    """In a stream, only a call's first event has the id, the type and the name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    reasoning: str
    """The same text: clients read one name or the other."""
    tool_calls: list[ReplyCall]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChunkChoice(TypedDict):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(openai.Envelope):
    choices: list[ChatChoice]


class ChatChunk(openai.Envelope):
    choices: list[ChunkChoice]


@router.post(
    "/v1/chat/completions",
    body=ChatRequest,
    reply=ChatCompletion,
    events=ChatChunk,
    works=True,
    body_limit=MAX_CHAT_BYTES,
)
async def chat(service: Service, call: Call) -> Reply:
    """Answers a conversation. One that is too long is shortened, as `context_metrics` reports."""
    request, job = await prepare_chat(service, call, ChatRequest, partial(parse_json, call.body))
    writer = _Writer(job.choices, service.generator.spellings)
    if not request.stream:
        run = service.start(job, call)
        return LongReply(await openai.whole_reply(service, run, "chat.completion", writer.whole))
    openings = [_opening(choice.index) for choice in job.choices]
    return openai.streamed_reply(
        service, call, job, request.stream_options, "chat.completion.chunk", writer.chunk, openings
    )


async def prepare_chat(
    service: Service, call: Call, kind: type[RequestT], read: Callable[[], Json]
) -> tuple[RequestT, Job]:
    """`read` gives the body of a chat request, whatever dialect the call is in."""

    def check() -> RequestT:
        return openai.validate_streamable(service, kind, read())

    def prepare(request: RequestT, images: Sequence[Image]) -> tuple[RequestT, Job]:
        prompt = service.prompter.chat(request, call.caller, images)
        return request, service.generator.prepare([prompt], request)

    return await work_on_chat(service.prompter, call, check, prepare)


class _Writer:
    def __init__(self, choices: Sequence[Choice], spellings: Spellings) -> None:
        self._choices = choices
        self._spellings = spellings
        self._latest_calls = [-1] * len(choices)

    def whole(self, delta: Delta) -> ChatChoice:
        message = ReplyMessage(role="assistant", content=delta.text)
        for kind, text in self._choices[delta.choice].parts:
            match kind:
                case Kind.REASONING:
                    message.update(_reasoning(message.get("reasoning", "") + text))
                case Kind.CALL:
                    message.setdefault("tool_calls", []).append(_new_call(text))
                    message["content"] = delta.text or None
                case Kind.ARGUMENTS:
                    message["tool_calls"][-1]["function"]["arguments"] = text
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": _logprobs(delta.scores, self._spellings),
            "finish_reason": self._reason(delta),
        }

    def chunk(self, delta: Delta) -> ChunkChoice:
        return {
            "index": delta.choice,
            "delta": {} if delta.finish else self._addition(delta),
            "logprobs": _logprobs(delta.scores, self._spellings),
            "finish_reason": delta.finish and self._reason(delta),
        }

    def _addition(self, delta: Delta) -> ReplyMessage:
        match delta.kind:
            case Kind.TEXT:
                return {"content": delta.text}
            case Kind.REASONING:
                return _reasoning(delta.text)
            case Kind.CALL:
                self._latest_calls[delta.choice] += 1
                call = _new_call(delta.text)
            case Kind.ARGUMENTS:
                call = {"function": {"arguments": delta.text}}
        call["index"] = self._latest_calls[delta.choice]
        return {"tool_calls": [call]}

    def _reason(self, delta: Delta) -> FinishReason | None:
        choice = self._choices[delta.choice]
        return "tool_calls" if choice.calls and not choice.was_cut else delta.finish


def _opening(index: int) -> ChunkChoice:
    return {
        "index": index,
        "delta": {"role": "assistant", "content": ""},
        "logprobs": None,
        "finish_reason": None,
    }


def _reasoning(text: str) -> ReplyMessage:
    return {"reasoning_content": text, "reasoning": text}


def _new_call(name: str) -> ReplyCall:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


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
        "content": (
            {**entry(score.token, score.logprob), "top_logprobs": [entry(*e) for e in score.top]}
            for score in scores
        )
    }
