"""Requests in the shape of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shunter.chat.dialects.common import (
    Dialect,
    Json,
    image_part,
    named_choice,
    schema_format,
    text_part,
)
from shunter.chat.inputs import MAX_MESSAGES
from shunter.chat.tools import MAX_TOOLS, ToolName
from shunter.chat.validation import Input
from shunter.errors import RequestError

_BILLING_HEADER = "x-anthropic-billing-header"
"""Opens a line that differs in every request, and would defeat the prefix cache."""


def _as_blocks(content: object) -> object:
    return [text_part(content)] if isinstance(content, str) else content


class _Source(Input):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Content(Input):
    type: Literal["text", "image", "document"]
    text: str = ""
    source: _Source | None = None

    def as_part(self) -> Json:
        match self.type, self.source:
            case "text", _:
                return text_part(self.text)
            case "document", _Source(type="text", data=text):
                return text_part(text)
            case "image", _Source(type="url", url=url):
                return image_part(url)
            case "image", _Source(type="base64", media_type=kind, data=data):
                return image_part(f"data:{kind};base64,{data}")
        message = "An image needs a base64 or url source, and a document a text source"
        raise RequestError(message, param="messages")


_Contents = Annotated[
    list[_Content],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Content]),
]


class _Thinking(Input):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Input):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default={})


class _ToolResult(Input):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Contents = Field(default=[])
    is_error: bool = False

    def as_message(self) -> Json:
        parts = [text_part("Error:")] * self.is_error + [c.as_part() for c in self.content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


_Block = Annotated[_Content | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Turn(Input):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[_Block],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Block]),
    ]

    def as_messages(self) -> Iterator[Json]:
        """Results, which are blocks of a user's turn here, are messages of their own in a chat."""
        blocks = self.content
        results = [block.as_message() for block in blocks if isinstance(block, _ToolResult)]
        yield from results
        if results and len(results) == len(blocks):
            return
        yield {
            "role": self.role,
            "content": [block.as_part() for block in blocks if isinstance(block, _Content)],
            "reasoning": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in blocks
                if isinstance(block, _ToolUse)
            ],
        }


class _Tool(Input):
    type: str = "custom"
    """Tools of other types run on Anthropic's servers or have no schema, and are skipped."""
    name: ToolName
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"function": {**function, "parameters": self.input_schema}}


class _ToolChoice(Input):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json | str:
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class _ThinkingSetting(Input):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _Format(Input):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")


class _OutputConfig(Input):
    effort: str | None = None
    format: _Format | None = None


class MessagesInput(Dialect):
    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer continues it."""
    system: _Contents = Field(default=[])
    max_tokens: int | None = Field(default=None, ge=1)
    """Lowered to what the window has room for."""
    stop_sequences: list[str] = Field(default=[], fail_fast=True)
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingSetting = Field(default_factory=_ThinkingSetting)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    """An older name for `output_config.format`."""
    container: object = None
    """Refused, as is `mcp_servers`."""
    mcp_servers: object = None

    def _own_fields_as_chat(self) -> Json:
        for name in ("container", "mcp_servers"):
            if getattr(self, name):
                message = f"{name} is not supported: this server runs no tools"
                raise RequestError(message, param=name, code="unsupported_parameter")
        messages = [message for turn in self.messages for message in turn.as_messages()]
        if system := list(self._system_parts()):
            messages.insert(0, {"role": "system", "content": system})
        last = messages[-1]
        format_ = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools if tool.type == "custom"],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "enable_thinking": self.thinking.type != "disabled",
            "reasoning_effort": self.output_config.effort,
            "response_format": format_ and schema_format(format_.schema_),
        }

    def _system_parts(self) -> Iterator[Json]:
        for block in self.system:
            if not block.text.startswith(_BILLING_HEADER):
                yield block.as_part()
            elif rest := block.text.partition("\n")[2]:
                yield text_part(rest)
