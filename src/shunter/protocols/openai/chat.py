"""`/v1/chat/completions`: conversations, fitted into the window by the rolling context."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AliasChoices, BeforeValidator, Field
from typing_extensions import TypedDict

from shunter.chat.markup import Kind
from shunter.chat.pieces import TokenPieces
from shunter.chat.tools import custom_input
from shunter.engine import Finish
from shunter.generation import ChatRequest, Choice, Delta, Generation, Score
from shunter.protocols.openai.common import Envelope, OpenAIRequest, OpenAIWriter
from shunter.protocols.writer import Served, new_id
from shunter.sampling import TopCount
from shunter.validation import Json


def _count_of_alternatives(logprobs: object) -> object:
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class ChatCompletionRequest(ChatRequest, OpenAIRequest):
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
        self.logprobs = self.top_logprobs or self.logprobs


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


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class ChatChunk(Envelope):
    choices: list[ChunkChoice]


class ChatWriter(OpenAIWriter):
    document_type = "chat.completion"
    event_type = "chat.completion.chunk"

    def __init__(self, served: Served, request: ChatCompletionRequest) -> None:
        super().__init__(served, request)
        self._custom_tools = request.custom_tools
        self._calls: Counter[int] = Counter()
        """By choice: how many have been opened."""
        self._held: dict[int, list[str]] = {}
        """By choice: the name of a custom tool whose call is open, and its arguments so far."""

    def opening(self, generation: Generation) -> Iterator[Json]:
        delta = ReplyMessage(role="assistant", content="")
        for choice in generation.choices:
            opened = ChunkChoice(index=choice.index, delta=delta, logprobs=None, finish_reason=None)
            yield self.event(generation, opened)

    def whole_choice(self, generation: Generation, delta: Delta) -> ChatChoice:
        choice = generation.choices[delta.choice]
        return {
            "index": delta.choice,
            "message": whole_message(choice, self._custom_tools),
            "logprobs": _logprobs(delta.scores, choice.token_pieces),
            "finish_reason": finish_reason(choice),
        }

    def streamed_choice(self, generation: Generation, delta: Delta) -> ChunkChoice:
        choice = generation.choices[delta.choice]
        return {
            "index": delta.choice,
            "delta": self._addition(delta),
            "logprobs": _logprobs(delta.scores, choice.token_pieces),
            "finish_reason": delta.finish and finish_reason(choice),
        }

    def _addition(self, delta: Delta) -> ReplyMessage:
        choice, kind = delta.choice, None if delta.finish else delta.kind
        message, calls = ReplyMessage(), []
        if choice in self._held and kind in (Kind.CALL, None):
            calls.append(self._indexed(_call(self._custom_tools, *self._held.pop(choice)), choice))
        self._calls[choice] += kind is Kind.CALL
        match kind:
            case Kind.TEXT:
                message["content"] = delta.text
            case Kind.REASONING:
                message = _reasoning(delta.text)
            case Kind.CALL if delta.text in self._custom_tools:
                self._held[choice] = [delta.text]
            case Kind.CALL:
                calls.append(self._indexed(_call((), delta.text), choice))
            case Kind.ARGUMENTS if choice in self._held:
                self._held[choice].append(delta.text)
            case Kind.ARGUMENTS:
                calls.append(self._indexed({"function": {"arguments": delta.text}}, choice))
        if calls:
            message["tool_calls"] = calls
        return message

    def _indexed(self, call: ReplyCall, choice: int) -> ReplyCall:
        return call | {"index": self._calls[choice] - 1}


def whole_message(choice: Choice, custom_tools: Collection[str]) -> ReplyMessage:
    message = ReplyMessage(role="assistant", content=choice.text)
    calls: list[list[str]] = []
    for kind, text in choice.fragments:
        match kind:
            case Kind.REASONING:
                message.update(_reasoning(message.get("reasoning", "") + text))
            case Kind.CALL:
                calls.append([text])
            case Kind.ARGUMENTS:
                calls[-1].append(text)
    if calls:
        message["tool_calls"] = [_call(custom_tools, *call) for call in calls]
        message["content"] = message["content"] or None
    return message


def _call(custom_tools: Collection[str], name: str, *pieces: str) -> ReplyCall:
    id_, arguments = new_id("call_"), "".join(pieces)
    if name in custom_tools:
        custom = CalledCustomTool(name=name, input=custom_input(arguments))
        return {"id": id_, "type": "custom", "custom": custom}
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def finish_reason(choice: Choice) -> FinishReason | None:
    return "tool_calls" if choice.calls and not choice.was_cut else choice.finish


def _reasoning(text: str) -> ReplyMessage:
    return {"reasoning_content": text, "reasoning": text}


def _logprobs(scores: Sequence[Score], token_pieces: TokenPieces) -> ChatLogprobs | None:
    if not scores:
        return None

    def entry(token: int, logprob: float | None) -> TokenLogprob:
        return {
            "token": token_pieces.label(token),
            "logprob": logprob,
            "bytes": list(token_pieces[token]),
        }

    return {
        "content": (
            {**entry(score.token, score.logprob), "top_logprobs": [entry(*e) for e in score.top]}
            for score in scores
        )
    }
