"""`/v1/chat/completions`: conversations, fitted into the window by the rolling context."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field
from typing_extensions import TypedDict

from shunter.chat import ChatInput
from shunter.chat.markup import Kind
from shunter.chat.prompter import OpenedImages
from shunter.chat.spelling import Spellings
from shunter.chat.tools import custom_input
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

router = Router[Service]()


def _count_of_alternatives(logprobs: object) -> object:
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class ChatRequest(ChatInput, openai.StreamableRequest):
    logprobs: Annotated[
        TopCount | None,
        BeforeValidator(_count_of_alternatives, json_schema_input_type=bool | TopCount | None),
    ] = None
    """True, or the number of alternatives to report."""
    top_logprobs: TopCount = Field(
        default=0, validation_alias=AliasChoices("top_logprobs", "n_probs")
    )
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


class CalledCustomTool(TypedDict):
    name: str
    input: str


class ReplyCall(TypedDict):
    """In a stream, only a call's first event has the id, the type and the name.

    The call of a custom tool comes whole, in one event.
    """

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[CalledFunction]
    custom: NotRequired[CalledCustomTool]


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
    custom = {tool.function.name for tool in request.tools if tool.type == "custom"}
    writer = _Writer(job.choices, service.generator.spellings, custom)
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

    def prepare(request: RequestT, images: OpenedImages) -> tuple[RequestT, Job]:
        prompt = service.prompter.chat(request, call.caller, images)
        return request, service.generator.prepare([prompt], request)

    return await work_on_chat(service.prompter, call, check, prepare)


class _Writer:
    def __init__(
        self, choices: Sequence[Choice], spellings: Spellings, custom_tools: Collection[str]
    ) -> None:
        self._choices = choices
        self._spellings = spellings
        self._custom_tools = custom_tools
        self._latest_calls = [-1] * len(choices)
        self._held: dict[int, list[str]] = {}
        """By choice: the name of a custom tool whose call is open, and its arguments so far."""

    def whole(self, delta: Delta) -> ChatChoice:
        message = ReplyMessage(role="assistant", content=delta.text)
        calls: list[list[str]] = []
        for kind, text in self._choices[delta.choice].parts:
            match kind:
                case Kind.REASONING:
                    message.update(_reasoning(message.get("reasoning", "") + text))
                case Kind.CALL:
                    calls.append([text])
                case Kind.ARGUMENTS:
                    calls[-1].append(text)
        if calls:
            message["tool_calls"] = [self._call(*call) for call in calls]
            message["content"] = delta.text or None
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": _logprobs(delta.scores, self._spellings),
            "finish_reason": self._reason(delta),
        }

    def chunk(self, delta: Delta) -> ChunkChoice:
        return {
            "index": delta.choice,
            "delta": self._addition(delta),
            "logprobs": _logprobs(delta.scores, self._spellings),
            "finish_reason": delta.finish and self._reason(delta),
        }

    def _addition(self, delta: Delta) -> ReplyMessage:
        choice, kind = delta.choice, None if delta.finish else delta.kind
        message, calls = ReplyMessage(), []
        if choice in self._held and kind in (Kind.CALL, None):
            calls.append(self._indexed(self._call(*self._held.pop(choice)), choice))
        self._latest_calls[choice] += kind is Kind.CALL
        match kind:
            case Kind.TEXT:
                message["content"] = delta.text
            case Kind.REASONING:
                message = _reasoning(delta.text)
            case Kind.CALL if delta.text in self._custom_tools:
                self._held[choice] = [delta.text]
            case Kind.CALL:
                calls.append(self._indexed(self._call(delta.text), choice))
            case Kind.ARGUMENTS if choice in self._held:
                self._held[choice].append(delta.text)
            case Kind.ARGUMENTS:
                calls.append(self._indexed({"function": {"arguments": delta.text}}, choice))
        if calls:
            message["tool_calls"] = calls
        return message

    def _indexed(self, call: ReplyCall, choice: int) -> ReplyCall:
        return call | {"index": self._latest_calls[choice]}

    def _call(self, name: str, *pieces: str) -> ReplyCall:
        id_, arguments = new_id("call_"), "".join(pieces)
        if name in self._custom_tools:
            custom = CalledCustomTool(name=name, input=custom_input(arguments))
            return {"id": id_, "type": "custom", "custom": custom}
        return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}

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
