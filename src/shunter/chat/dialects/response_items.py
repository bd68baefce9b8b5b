"""The input items and tools of OpenAI's Responses API, as a chat's messages and tools."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from shunter.chat.dialects.common import Json, as_text, call_of, image_part, text_part
from shunter.chat.tools import CUSTOM_INPUT, MAX_TOOLS, ToolName
from shunter.chat.validation import Input

STATELESS = "this server stores nothing, so send the whole conversation as input"

_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_OWN_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
_BOOKKEEPING = ("type", "id", "call_id", "status", "caller", "execution")


class _Content(Input):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: str | None = None

    def as_part(self) -> Json:
        if self.type == "input_image":
            return image_part(self.image_url, self.detail) if self.image_url else {"type": "file"}
        if self.type in _TEXTS or self.text or self.refusal:
            return text_part(self.text or self.refusal)
        return {"type": self.type}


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

    def as_chat(self, name: str) -> Json:
        fields = self.model_dump(include={"description", "parameters", "strict", "format"})
        return {"type": self.type, self.type: {"name": name, **fields}}


class OfferedTool(NamedTuple):
    tool: _Callable
    namespace: str | None


class Tool(_Callable):
    tools: list[_Callable] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    def offered(self) -> Iterator[tuple[str, OfferedTool]]:
        """By the names under which the model knows them."""
        namespace = self.name if self.type == "namespace" else None
        for tool in self.tools if namespace else [self]:
            if tool.type in ("function", "custom"):
                yield flat_name(namespace, tool.name or ""), OfferedTool(tool, namespace)


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Item(Input):
    type: str = "message"
    """A call of a hosted tool is skipped, unless its result is an item too."""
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
        return {"type": kind, "tools": tools or []}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_messages(items: Sequence[Item]) -> list[Json]:
    """The items of one reply (its reasoning, its text and its calls) become one message again."""
    messages: list[Json] = []

    def reply(*, taken: Sequence[str] = ()) -> Json:
        """The latest message, unless it is another's or already has one of the `taken` fields."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last[field] for field in taken):
            messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        parts = [content.as_part() for content in item.content]
        match item.type:
            case "message" if item.role == "assistant":
                reply(taken=["content"])["content"] = parts
            case "message":
                messages.append({"role": item.role, "content": parts})
            case "reasoning":
                thought = "\n".join(content.text for content in item.content or item.summary)
                reply(taken=["reasoning", "content", "tool_calls"])["reasoning"] = thought
            case "function_call" | "custom_tool_call":
                custom = item.type == "custom_tool_call"
                arguments = {CUSTOM_INPUT: item.input} if custom else item.arguments
                name = flat_name(item.namespace, item.name)
                reply()["tool_calls"].append(call_of(item.call_id, name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                output = [content.as_part() for content in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
    return messages
