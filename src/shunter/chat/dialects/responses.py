"""Requests in the shape of OpenAI's Responses API, without its stored state."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from shunter.chat.dialects.common import (
    Dialect,
    Json,
    image_part,
    named_choice,
    schema_format,
    text_part,
)
from shunter.chat.inputs import MAX_MESSAGES
from shunter.chat.tools import MAX_TOOLS, Mode, ToolName
from shunter.chat.validation import Input
from shunter.errors import RequestError

CUSTOM_INPUT = "input"
"""A custom tool takes free text. The model sees a function with this one parameter."""

_STATELESS = "this server stores nothing, so send the whole conversation as input"
_UNSUPPORTED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "store": _STATELESS,
    "background": _STATELESS,
    "context_management": "the input is never shortened",
    "top_logprobs": "use /v1/chat/completions",
}


class _Content(Input):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"
    ] = "input_text"
    text: str = ""
    image_url: str = ""
    detail: str | None = None

    def as_part(self) -> Json:
        if self.type == "input_image":
            return image_part(self.image_url, self.detail)
        return text_part(self.text)


_Contents = Annotated[
    list[_Content],
    Field(fail_fast=True),
    BeforeValidator(
        lambda content: [{"text": content}] if isinstance(content, str) else content,
        json_schema_input_type=str | list[_Content],
    ),
]


class _Item(Input):
    type: str = "message"
    """The calls and results of hosted tools are skipped."""
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: _Contents = Field(default=[])
    summary: _Contents = Field(default=[])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""
    output: _Contents = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        kind = data.get("type") or ("message" if data.keys() - {"id", "type"} else "item_reference")
        if kind in ("item_reference", "compaction"):
            raise ValueError(f"{kind} is not supported: {_STATELESS}")
        ours = ("message", "reasoning", "function_call", "custom_tool_call")
        return data if str(kind).removesuffix("_output") in ours else {"type": kind}


class _Callable(Input):
    model_config = ConfigDict(extra="allow")  # The reply repeats the tools as they were given.

    type: str = "function"
    """Only `function`, `custom` and `namespace` tools can be called. Hosted ones are skipped."""
    name: ToolName | None = None
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default={})

    def as_function(self, name: str) -> Json:
        parameters = self.parameters
        if self.type == "custom":
            grammar = self.format.get("definition")
            about = f"Text in this grammar:\n{grammar}" if grammar else "Free text"
            properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
            parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        described = self.model_dump(include={"description", "strict"})
        return {"name": name, **described, "parameters": parameters}


class _Tool(_Callable):
    tools: list[_Callable] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)


class OfferedTool(NamedTuple):
    tool: _Callable
    namespace: str | None


class _Named(Input):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def as_chat(self) -> Json:
        return named_choice(_flat_name(self.namespace, self.name))


class _Subset(Input):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def as_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": subset}


class _Format(Input):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")

    def as_chat(self) -> Json:
        return schema_format(self.schema_) if self.type == "json_schema" else {"type": self.type}


class _Text(Input):
    format: _Format = Field(default_factory=_Format)


class _Reasoning(Input):
    effort: str | None = None


class ResponsesInput(Dialect):
    input: Annotated[
        list[_Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(
            lambda items: [{"content": items}] if isinstance(items, str) else items,
            json_schema_input_type=str | list[_Item],
        ),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    """Lowered to what the window has room for."""
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Mode | _Named | _Subset = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    truncation: Literal["disabled"] = "disabled"
    metadata: Json = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for name, reason in _UNSUPPORTED.items():
            if isinstance(body, Mapping) and body.get(name):
                message = f"{name} is not supported: {reason}"
                raise RequestError(message, param=name, code="unsupported_parameter")
        return body

    @cached_property
    def offered(self) -> Mapping[str, OfferedTool]:
        """By the names under which the model knows them."""
        return dict(self._offered())

    def _own_fields_as_chat(self) -> Json:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        return {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": o.tool.as_function(name)} for name, o in self._offered()],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.as_chat(),
        }

    def _offered(self) -> Iterator[tuple[str, OfferedTool]]:
        for entry in self.tools:
            namespace = entry.name if entry.type == "namespace" else None
            for tool in entry.tools if namespace else [entry]:
                if tool.type in ("function", "custom"):
                    yield _flat_name(namespace, tool.name or ""), OfferedTool(tool, namespace)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _messages(items: Sequence[_Item]) -> list[Json]:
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
                function = {
                    "name": _flat_name(item.namespace, item.name),
                    "arguments": {CUSTOM_INPUT: item.input} if custom else item.arguments,
                }
                reply()["tool_calls"].append({"id": item.call_id, "function": function})
            case "function_call_output" | "custom_tool_call_output":
                output = [content.as_part() for content in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
    return messages
