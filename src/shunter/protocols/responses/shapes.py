"""What a Responses reply and its events hold."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from shunter.protocols.llama_server.timings import Timings
from shunter.protocols.writer import ProgressReport
from shunter.validation import Json


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[Json]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _OutputItem(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class _OutputCall(_OutputItem):
    call_id: str
    name: str
    namespace: NotRequired[str]


class OutputFunctionCall(_OutputCall):
    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(_OutputCall):
    type: Literal["custom_tool_call"]
    input: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall


class InputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ResponseError(TypedDict):
    code: str
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"] | None
    """Null if the response was cancelled."""


class ModelResponse(TypedDict):
    """The fields from `tools` on repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    dropped_characters: NotRequired[int]
    store: Literal[False]
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    instructions: str | None
    max_output_tokens: int | None
    metadata: Json
    temperature: float | None
    top_p: float | None
    truncation: Literal["disabled"]


class _Event(TypedDict):
    sequence_number: int


class StatusEvent(_Event):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: ModelResponse
    timings: NotRequired[Timings]
    """In the event that ends an answer."""
    prompt_progress: NotRequired[ProgressReport]


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _EventInItem(_Event):
    item_id: str
    output_index: int


class PartEvent(_EventInItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class DeltaEvent(_EventInItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    delta: str
    content_index: NotRequired[int]
    logprobs: NotRequired[list[Json]]


class TextDoneEvent(_EventInItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    content_index: int
    text: str
    logprobs: NotRequired[list[Json]]


class ArgumentsDoneEvent(_EventInItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class InputDoneEvent(_EventInItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


ResponseEvent = (
    StatusEvent
    | ItemEvent
    | PartEvent
    | DeltaEvent
    | TextDoneEvent
    | ArgumentsDoneEvent
    | InputDoneEvent
)
