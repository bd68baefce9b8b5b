"""The input items and tools of OpenAI's Responses API, as a chat's messages and tools."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from shunter.chat.content import (
    ContentPart,
    Detail,
    ImagePart,
    MessageInput,
    PartType,
    TextPart,
    ToolCall,
    UnreadPart,
    as_text,
)
from shunter.chat.tools import CUSTOM_INPUT, MAX_NAME_LENGTH, MAX_TOOLS, ToolInput, ToolName
from shunter.validation import Input, Json

STATELESS = "this server stores nothing, so send the whole conversation as input"

_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_OWN_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
_RESULTS = ("output", "outputs", "results", "error")
_FINISHED_CALL = "finished_call"
"""A hosted tool's item that holds both the call and its result."""
_BOOKKEEPING = ("type", "id", "call_id", "status", "caller", "execution")


class _Content(Input):
    type: PartType = "input_text"
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: Detail = "auto"

    def as_part(self) -> ContentPart:
        if self.type == "input_image" and self.image_url:
            return ImagePart.of(self.image_url, self.detail)
        if self.type in _TEXTS or self.text or self.refusal:
            return TextPart(text=self.text or self.refusal)
        return UnreadPart(type="file" if self.type == "input_image" else self.type)


_Contents = Annotated[
    list[_Content],
    Field(fail_fast=True),
    BeforeValidator(
        lambda content: [{"text": content}] if isinstance(content, str) else content,
        json_schema_input_type=str | list[_Content],
    ),
]


class _Callable(Input):
    model_config = ConfigDict(extra="allow")  # The reply repeats the tools as they were given.

    type: str = "function"
    """Only `function`, `custom` and `namespace` tools can be called. Hosted ones are skipped."""
    name: ToolName | None = None
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default={})

    def to_chat(self, name: str) -> ToolInput:
        """A chat's tool has the same fields, under the name of its type."""
        fields = vars(self) | {"name": name}
        return ToolInput.model_validate({"type": self.type, self.type: fields})


class OfferedTool(NamedTuple):
    tool: _Callable
    namespace: str | None


class Tool(_Callable):
    tools: list[_Callable] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, offered in self.offered():
            if not offered.tool.name or len(name) > MAX_NAME_LENGTH:
                raise ValueError(f"a tool needs a name, of at most {MAX_NAME_LENGTH} characters")
        return self

    def offered(self) -> Iterator[tuple[str, OfferedTool]]:
        """By the names under which the model knows them."""
        namespace = self.name if self.type == "namespace" else None
        for tool in self.tools if namespace else [self]:
            if tool.type in ("function", "custom"):
                yield flat_name(namespace, tool.name or ""), OfferedTool(tool, namespace)


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Item(Input):
    type: str = "message"
    """A call of a hosted tool is skipped, unless it or a later item has its result."""
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: _Contents = Field(default=[])
    summary: _Contents = Field(default=[])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""
    output: _Contents = Field(default=[])
    tools: Tools = Field(default=[])
    """Offered besides the request's own."""

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, data: Any) -> Any:
        """The calls of shells, patchers and other built-in tools become those of functions."""
        if not isinstance(data, Mapping):
            return data
        kind = data.get("type") or ("message" if data.keys() - {"id", "type"} else "item_reference")
        if kind in ("item_reference", "compaction", "compaction_trigger"):
            raise ValueError(f"{kind} is not supported: {STATELESS}")
        if not isinstance(kind, str) or kind.removesuffix("_output") in _OWN_ITEMS:
            return data
        call_id = data.get("call_id") or data.get("id") or ""
        rest = {name: value for name, value in data.items() if name not in _BOOKKEEPING}
        tools = data.get("tools") if kind in ("additional_tools", "tool_search_output") else None
        if kind.endswith("_output"):
            output = as_text(rest.get("output", rest))
            result = {"type": "function_call_output", "call_id": call_id, "output": output}
            return result | {"tools": tools or []}
        if data.get("call_id"):
            name = kind.removesuffix("_call")
            return {"type": "function_call", "call_id": call_id, "name": name, "arguments": rest}
        if results := [rest[name] for name in _RESULTS if rest.get(name)]:
            given = {name: rest[name] for name in ("action", "queries", "code") if name in rest}
            return {
                "type": _FINISHED_CALL,
                "call_id": call_id,
                "name": rest.get("name") or kind.removesuffix("_call"),
                "arguments": rest.get("arguments") or given,
                "output": as_text(results[0]),
            }
        return {"type": kind, "tools": tools or []}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_messages(items: Sequence[Item]) -> list[MessageInput]:
    """The items of one reply (its reasoning, its text and its calls) become one message again."""
    messages: list[MessageInput] = []

    def reply(*taken: str) -> MessageInput:
        """The latest message, unless it is another's or already has one of the `taken` fields."""
        last = messages[-1] if messages else MessageInput()
        if last.role != "assistant" or any(getattr(last, field) for field in taken):
            messages.append(MessageInput(role="assistant", content=[]))
        return messages[-1]

    for item in items:
        parts = [content.as_part() for content in item.content]
        if item.type == "message" and item.role == "assistant":
            reply("content").content = parts
        elif item.type == "message":
            messages.append(MessageInput(role=item.role, content=parts))
        elif item.type == "reasoning":
            thought = "\n".join(content.text for content in item.content or item.summary)
            reply("reasoning", "content", "tool_calls").reasoning = thought
        if item.type in ("function_call", "custom_tool_call", _FINISHED_CALL):
            custom = item.type == "custom_tool_call"
            arguments = {CUSTOM_INPUT: item.input} if custom else item.arguments
            message = reply()
            message.tool_calls = calls = message.tool_calls or []
            calls.append(ToolCall.of(item.call_id, flat_name(item.namespace, item.name), arguments))
        if item.type in ("function_call_output", "custom_tool_call_output", _FINISHED_CALL):
            output = [content.as_part() for content in item.output]
            messages.append(MessageInput(role="tool", tool_call_id=item.call_id, content=output))
    return messages
