"""The turns and content blocks of Anthropic's Messages API, as a chat's messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from shunter.chat.content import (
    ContentPart,
    ImagePart,
    MessageInput,
    TextPart,
    ToolCall,
    UnreadPart,
    as_text,
)
from shunter.validation import Input, Json

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_SILENT = ("thinking", "redacted_thinking", "fallback", "mcp_tool_listing", *_TOOL_CHANGES)
"""Blocks that add nothing to a message's content."""


def _as_blocks(content: object) -> object:
    """The results of Anthropic's own tools are single blocks."""
    if isinstance(content, dict):
        return [content]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Source(Input):
    type: Literal["base64", "url", "text", "content", "file"]
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "Blocks" = Field(default=[])


class Block(Input):
    """There are new types every few months, and one that is refused ends an agent's session."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str = ""
    thinking: str = ""
    refusal: str = ""
    title: str = ""
    context: str = ""
    source: _Source | str | None = None
    content: "Blocks" = Field(default=[])
    id: str = ""
    name: str = ""
    input: Json = Field(default={})
    tool_use_id: str = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        needed = {"image": "source", "tool_use": "name", "tool_result": "tool_use_id"}
        if (name := needed.get(self.type)) and name not in self.model_fields_set:
            raise ValueError(f"a block of type {self.type} needs a {name}")
        return self

    @property
    def is_call(self) -> bool:
        return self.type.endswith("tool_use")

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    def parts(self) -> Iterator[ContentPart]:
        if self.type in ("document", "search_result"):
            origin = self.source if isinstance(self.source, str) else ""
            yield from (TextPart(text=t) for t in (self.title, origin, self.context) if t)
        match self.type, self.source:
            case "text" | "refusal", _:
                yield TextPart(text=self.text or self.refusal)
            case "image", _Source(type="url", url=url):
                yield ImagePart.of(url)
            case "image", _Source(type="base64", media_type=kind, data=data):
                yield ImagePart.of(f"data:{kind};base64,{data}")
            case "document", _Source(type="text", data=text):
                yield TextPart(text=text)
            case "document", _Source(type="content", content=blocks):
                yield from parts_of(blocks)
            case "search_result" | "compaction", _:
                yield from parts_of(self.content)
            case "document", _:
                yield UnreadPart(type="document")
            case "image" | "container_upload", _:
                yield UnreadPart(type="file")
            case kind, _ if kind not in _SILENT and not self.is_call:
                fields = self.model_dump(exclude_unset=True, exclude={"cache_control"})
                yield TextPart(text=as_text(fields))

    def as_result(self) -> MessageInput:
        parts = [*[TextPart(text="Error:")] * self.is_error, *parts_of(self.content)]
        return MessageInput(role="tool", tool_call_id=self.tool_use_id, content=parts)


Blocks = Annotated[
    list[Block],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block]),
]


class Effort(Input):
    effort: str | None = None


class Turn(Input):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default=[])
    clear_at: Literal["next_user_message", "never"] = "never"
    """Until when a system message is shown."""
    output_config: Effort = Field(default_factory=Effort)

    def as_messages(self) -> Iterator[MessageInput]:
        """Results are messages of their own in a chat. A user's come before the user's text."""
        blocks = self.content
        if self.role == "user":
            blocks = sorted(blocks, key=lambda block: not block.is_result)
        if not blocks and self.role != "system":
            yield self._message([])
        for are_results, group in groupby(blocks, lambda block: block.is_result):
            if are_results:
                yield from map(Block.as_result, group)
            elif (message := self._message(list(group))).content or self.role != "system":
                yield message

    def tool_changes(self) -> Iterator[tuple[str, Any]]:
        """Each one's type and `tool`. A compaction block carries those of the turns it replaced."""
        for block in self.content:
            fields = block.model_extra or {}
            if block.type in _TOOL_CHANGES:
                yield block.type, fields.get("tool")
            elif isinstance(changes := fields.get("tool_changes"), list):
                yield from (
                    (c.get("type", ""), c.get("tool")) for c in changes if isinstance(c, dict)
                )

    def _message(self, blocks: list[Block]) -> MessageInput:
        return MessageInput(
            role=self.role,
            content=parts_of(blocks),
            reasoning="".join(block.thinking for block in blocks),
            tool_calls=[ToolCall.of(b.id, b.name, b.input) for b in blocks if b.is_call],
        )


def parts_of(blocks: list[Block]) -> list[ContentPart]:
    return [part for block in blocks for part in block.parts()]
