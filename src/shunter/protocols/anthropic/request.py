"""Requests in the shape of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AliasPath, BeforeValidator, Field, model_validator

from shunter.chat.content import ContentPart, MessageInput, TextPart, as_text
from shunter.chat.inputs import MAX_MESSAGES
from shunter.chat.tools import MAX_TOOLS, NamedChoice, Tool, ToolChoice, ToolInput, ToolName
from shunter.errors import RequestError, unsupported
from shunter.generation import ChatRequest
from shunter.generation.shapes import ResponseFormat
from shunter.protocols.agents import AgentRequest, check_tool_count, forget_thoughts
from shunter.protocols.anthropic.blocks import Blocks, Effort, Turn
from shunter.validation import Input, Json, validate

_BILLING_HEADER = "x-anthropic-billing-header"
"""Opens a line that differs in every request, and would defeat the prefix cache."""
_NEVER_SHORTENED = "the conversation is never shortened"
_REFUSED = {
    "container": "this server runs no tools",
    "mcp_servers": "this server runs no tools",
    "thread": "this server stores nothing, so send the whole conversation",
    "compaction": _NEVER_SHORTENED,
}


class _Tool(Input):
    type: str = "custom"
    """Tools of other types run on Anthropic's servers or have no schema, and are skipped."""
    name: ToolName | None = None
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default=[], fail_fast=True)
    strict: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self

    def to_chat(self) -> ToolInput:
        examples = (f"Example: {as_text(example)}" for example in self.input_examples)
        description = "\n".join([self.description, *examples])
        tool = Tool(name=self.name or "", description=description, strict=self.strict)
        if self.input_schema is not None:
            tool.parameters = self.input_schema
        return ToolInput(function=tool)


class _Addition(Input):
    tool_addition: _Tool


class _ToolChoice(Input):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> ToolChoice:
        if self.type == "tool":
            return NamedChoice.of(self.name)
        return "required" if self.type == "any" else self.type


class _Thinking(Input):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)
    """A thought is closed after this many tokens."""


class _Format(Input):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")


class _OutputConfig(Effort):
    format: _Format | None = None
    task_budget: object = None
    """Refused."""


class _Edit(Input):
    type: str
    """Thoughts are cleared. Any other edit is refused, once its trigger has been reached."""
    kept_turns: int | None = Field(default=None, validation_alias=AliasPath("keep", "value"))
    unit: str = Field(default="input_tokens", validation_alias=AliasPath("trigger", "type"))
    trigger: int = Field(default=100_000, validation_alias=AliasPath("trigger", "value"))

    @property
    def clears_thoughts(self) -> bool:
        return self.type.startswith("clear_thinking")


class _ContextManagement(Input):
    edits: list[_Edit] = Field(default=[], fail_fast=True)


class _Resumption(Input):
    token: str = ""
    """Refused. None is ever given out."""


def _as_setting(setting: Any) -> Any:
    """A chat's way to say that nothing may be shortened is true here already."""
    return {} if setting is False else setting


class MessagesRequest(AgentRequest):
    """`max_tokens` is lowered to what the window has room for, and 0 only fills the cache."""

    refused = _REFUSED

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer continues it."""
    system: Blocks = Field(default=[])
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    """An older name for `output_config.format`."""
    context_management: Annotated[_ContextManagement, BeforeValidator(_as_setting)] = Field(
        default_factory=_ContextManagement
    )
    resumption: _Resumption = Field(default_factory=_Resumption)

    def _to_chat(self) -> ChatRequest:
        if self.output_config.task_budget:
            raise unsupported("output_config.task_budget", "the model cannot pace itself")
        if self.resumption.token:
            raise unsupported("resumption.token", "this server gives out none")
        messages = self._messages()
        continued = any(m.role == "assistant" and not m.tool_calls for m in messages[-1:])
        format_ = self.output_config.format or self.output_format
        configs = [*(turn.output_config for turn in reversed(self.messages)), self.output_config]
        return self._chat(
            messages=messages,
            continue_final_message=continued,
            tools=[tool.to_chat() for tool in self._offered() if tool.type == "custom"],
            tool_choice=self.tool_choice.to_chat(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
            enable_thinking=bool(self.enable_thinking),
            reasoning_effort=next((config.effort for config in configs if config.effort), None),
            response_format=format_ and ResponseFormat(type="json_schema", schema=format_.schema_),
        )

    def check_edits(self, prompt_tokens: int) -> None:
        """Until an edit's trigger, Anthropic leaves the conversation whole too."""
        edits = [edit for edit in self.context_management.edits if not edit.clears_thoughts]
        turns = self.messages if edits else ()  # This runs on the event loop.
        calls = sum(block.is_call for turn in turns for block in turn.content)
        for edit in edits:
            if (calls if edit.unit == "tool_uses" else prompt_tokens) > edit.trigger:
                raise unsupported("context_management", _NEVER_SHORTENED)

    def _messages(self) -> list[MessageInput]:
        asked = max((i for i, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        shown = (t for i, t in enumerate(self.messages) if t.clear_at == "never" or i >= asked)
        messages = [message for turn in shown for message in turn.as_messages()]
        for edit in self.context_management.edits:
            if edit.clears_thoughts and edit.kept_turns is not None:
                forget_thoughts(messages, edit.kept_turns)
        if system := list(self._system_parts()):
            messages.insert(0, MessageInput(role="system", content=system))
        if len(messages) > MAX_MESSAGES:
            reason = f"A chat can hold at most {MAX_MESSAGES} messages and results"
            raise RequestError(reason, param="messages")
        return messages

    def _system_parts(self) -> Iterator[ContentPart]:
        for block in self.system:
            if not block.text.startswith(_BILLING_HEADER):
                yield from block.parts()
            elif rest := block.text.partition("\n")[2]:
                yield TextPart(text=rest)

    def _offered(self) -> list[_Tool]:
        """The request's tools, after the conversation's additions and removals."""
        defined: dict[str | None, _Tool] = {}
        removed: set[str | None] = set()
        for change in (change for turn in self.messages for change in turn.tool_changes()):
            match change:
                case "tool_addition", {"definition": dict(definition)}:
                    tool = validate(_Addition, {"tool_addition": definition}).tool_addition
                    defined[tool.name] = tool
                    removed.discard(tool.name)
                case "tool_addition", {"name": str(name)}:
                    removed.discard(name)
                case "tool_removal", {"name": str(name)}:
                    removed.add(name)
        tools = [*(tool for tool in self.tools if tool.name not in defined), *defined.values()]
        check_tool_count(tools)
        return [tool for tool in tools if tool.name not in removed]
