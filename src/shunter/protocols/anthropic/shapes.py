"""What a Messages reply, its events and its errors hold."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from shunter.http.errors import ErrorDetail
from shunter.protocols.writer import ProgressReport
from shunter.validation import Json


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(TypedDict):
    """The three kinds of input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Stop(TypedDict):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class Message(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage
    dropped_characters: NotRequired[int]


class TokenCount(TypedDict):
    input_tokens: int


class MessageFailure(TypedDict):
    type: Literal["error"]
    error: ErrorDetail


class MessageStart(TypedDict):
    type: Literal["message_start"]
    message: Message


class BlockStart(TypedDict):
    type: Literal["content_block_start"]
    index: int
    content_block: ReplyBlock


class BlockGrowth(TypedDict):
    """It has one of the four texts, as its type says."""

    type: Literal["text_delta", "thinking_delta", "input_json_delta", "signature_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    partial_json: NotRequired[str]
    signature: NotRequired[str]


class BlockDelta(TypedDict):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockGrowth


class BlockStop(TypedDict):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(TypedDict):
    type: Literal["message_delta"]
    delta: Stop
    usage: MessageUsage


class MessageStop(TypedDict):
    type: Literal["message_stop"]


class Ping(TypedDict):
    type: Literal["ping"]
    prompt_progress: NotRequired[ProgressReport]


MessageEvent = (
    MessageStart
    | BlockStart
    | BlockDelta
    | BlockStop
    | MessageDelta
    | MessageStop
    | Ping
    | MessageFailure
)
