"""Requests in the shape of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BeforeValidator, Field

from shunter.chat.dialects.common import (
    Dialect,
    Json,
    as_text,
    forget_thoughts,
    named_choice,
    schema_format,
    text_part,
)
from shunter.chat.dialects.message_blocks import Blocks, Effort, Turn
from shunter.chat.inputs import MAX_MESSAGES, UNLIMITED
from shunter.chat.tools import MAX_TOOLS, ToolName
from shunter.chat.unsupported import refuse
from shunter.chat.validation import Input, validate

_BILLING_HEADER = "x-anthropic-billing-header"
"""Opens a line that differs in every request, and would defeat the prefix cache."""
_NEVER_SHORTENED = "the conversation is never shortened"
_UNSUPPORTED = {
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

    def as_chat(self) -> Json:
        examples = (f"Example: {as_text(example)}" for example in self.input_examples)
        description = "\n".join([self.description, *examples])
        function = {"name": self.name, "description": description, "strict": self.strict}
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
    """Only the clearing of thoughts is supported."""
    kept_turns: int | None = Field(default=None, validation_alias=AliasPath("keep", "value"))


class _ContextManagement(Input):
    edits: list[_Edit] = Field(default=[], fail_fast=True)


class _Resumption(Input):
    token: str = ""
    """Refused. None is ever given out."""


def _as_setting(setting: Any) -> Any:
    """A chat's way to say that nothing may be shortened is true here already."""
    return {} if setting is False else setting


class MessagesInput(Dialect):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer continues it."""
    system: Blocks = Field(default=[])
    max_tokens: int | None = Field(default=None, ge=UNLIMITED)
    """Lowered to what the window has room for. 0 only reads the prompt into the cache."""
    stop_sequences: list[str] | None = Field(default=None, fail_fast=True)
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingSetting = Field(default_factory=_ThinkingSetting)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    """An older name for `output_config.format`."""
    context_management: Annotated[_ContextManagement, BeforeValidator(_as_setting)] = Field(
        default_factory=_ContextManagement
    )
    resumption: _Resumption = Field(default_factory=_Resumption)

    def _own_fields_as_chat(self) -> Json:
        added = self.model_extra or {}
        for name, reason in _UNSUPPORTED.items():
            if added.get(name):
                refuse(name, reason)
        if self.output_config.task_budget:
            refuse("output_config.task_budget", "the model cannot pace itself")
        if self.resumption.token:
            refuse("resumption.token", "this server gives out none")
        messages = self._messages()
        last = messages[-1] if messages else {}
        format_ = self.output_config.format or self.output_format
        efforts = [
            self.output_config.effort,
            *(turn.output_config.effort for turn in self.messages),
        ]
        thinks = self.thinking.type != "disabled"
        return {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self._offered() if tool.type == "custom"],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
            "enable_thinking": added.get("enable_thinking", thinks),
            "thinking_token_budget": self.thinking.budget_tokens,
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "response_format": format_ and schema_format(format_.schema_),
        }

    def _messages(self) -> list[Json]:
        asked = max((i for i, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        shown = (t for i, t in enumerate(self.messages) if t.clear_at == "never" or i >= asked)
        messages = [message for turn in shown for message in turn.as_messages()]
        for edit in self.context_management.edits:
            if not edit.type.startswith("clear_thinking"):
                refuse("context_management", _NEVER_SHORTENED)
            if edit.kept_turns is not None:
                forget_thoughts(messages, edit.kept_turns)
        if system := list(self._system_parts()):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _system_parts(self) -> Iterator[Json]:
        for block in self.system:
            if not block.text.startswith(_BILLING_HEADER):
                yield from block.parts()
            elif rest := block.text.partition("\n")[2]:
                yield text_part(rest)

    def _offered(self) -> list[_Tool]:
        """The request's tools, after the conversation's additions and removals."""
        defined: dict[str | None, _Tool] = {}
        removed: set[str | None] = set()
        for change in (change for turn in self.messages for change in turn.tool_changes()):
            match change:
                case "tool_addition", {"definition": dict(definition)}:
                    tool = validate(_Tool, definition)
                    defined[tool.name] = tool
                    removed.discard(tool.name)
                case "tool_addition", {"name": str(name)}:
                    removed.discard(name)
                case "tool_removal", {"name": str(name)}:
                    removed.add(name)
        tools = [*(tool for tool in self.tools if tool.name not in defined), *defined.values()]
        return [tool for tool in tools if tool.name not in removed]
