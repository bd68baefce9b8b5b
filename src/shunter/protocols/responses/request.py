"""Requests in the shape of OpenAI's Responses API, without its stored state."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from shunter.chat.content import MessageInput
from shunter.chat.inputs import MAX_MESSAGES, UNLIMITED, Verbosity
from shunter.chat.tools import MAX_TOOLS, AllowedTools, Mode, NamedChoice, SubsetChoice
from shunter.errors import RequestError, unsupported
from shunter.generation import ChatRequest
from shunter.generation.shapes import ResponseFormat
from shunter.protocols.agents import AgentRequest, check_tool_count, forget_thoughts
from shunter.protocols.responses.items import (
    STATELESS,
    Item,
    OfferedTool,
    Tool,
    Tools,
    as_messages,
    flat_name,
)
from shunter.validation import Input, Json

_REFUSED = {
    "previous_response_id": STATELESS,
    "conversation": STATELESS,
    "prompt": STATELESS,
    "store": STATELESS,
    "background": STATELESS,
    "context_management": "the input is never shortened",
}


class _Named(Input):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def to_chat(self) -> NamedChoice:
        return NamedChoice.of(flat_name(self.namespace, self.name))


class _Subset(Input):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def to_chat(self) -> SubsetChoice:
        if not self.tools:
            raise RequestError("tool_choice must allow at least one tool", param="tool_choice")
        allowed = AllowedTools(mode=self.mode, tools=[tool.to_chat() for tool in self.tools])
        return SubsetChoice(type=self.type, allowed_tools=allowed)


class _Format(Input):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")

    def to_chat(self) -> ResponseFormat:
        return ResponseFormat(type=self.type, schema=self.schema_ if self.type != "text" else None)


class _Text(Input):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _Reasoning(Input):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    """With `current_turn`, earlier thoughts are not given to the template."""
    mode: Literal["standard"] = "standard"


class _Reference(Input):
    type: str
    name: str = ""
    namespace: str | None = None


class _Entry(Input):
    definition: Tool | None = None
    reference: _Reference | None = None


_Entries = Annotated[list[_Entry], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _ToolUpdate(Input):
    replace: _Entries | None = None
    add: _Entries = Field(default=[])
    remove: list[_Reference] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)


class _Update(Input):
    """Replaces the request's own settings."""

    type: Literal["configuration_update"]
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _Text = Field(default_factory=_Text)
    tools: _ToolUpdate = Field(default_factory=_ToolUpdate)


class _CacheOptions(Input):
    prewarm: bool = False
    """The prompt is only read into the prefix cache."""


def _kind_of_item(item: Any) -> str:
    is_update = isinstance(item, Mapping) and item.get("type") == "configuration_update"
    return "_Update" if is_update else "Item"


_Items = list[
    Annotated[
        Annotated[Item, Tag("Item")] | Annotated[_Update, Tag("_Update")],
        Discriminator(_kind_of_item),
    ]
]


class ResponsesRequest(AgentRequest):
    refused = _REFUSED

    input: Annotated[
        _Items,
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(
            lambda items: [{"content": items}] if isinstance(items, str) else items,
            json_schema_input_type=str | _Items,
        ),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=UNLIMITED)
    """Lowered to what the window has room for."""
    tools: Tools = Field(default=[])
    tool_choice: Mode | _Named | _Subset = "auto"
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    truncation: Literal["disabled"] = "disabled"
    include: list[str] = Field(default=[], fail_fast=True)
    """Log-probabilities are refused. The rest concern hosted tools or hidden thoughts."""
    prompt_cache_options: _CacheOptions = Field(default_factory=_CacheOptions)

    @cached_property
    def offered(self) -> Mapping[str, OfferedTool]:
        """After the input's own changes, by the names under which the model knows them."""
        known = _by_name(self.tools)
        if len(known) < sum(1 for tool in self.tools for _ in tool.offered()):
            raise RequestError("Two tools have the same name", param="tools")
        active = dict(known)
        for item in self.input:
            if len(known) > MAX_TOOLS:
                break
            if isinstance(item, Item):
                added = _by_name(item.tools)
            else:
                entries = [*(item.tools.replace or ()), *item.tools.add]
                added = _by_name(entry.definition for entry in entries if entry.definition)
                added |= _covered(known, [entry.reference for entry in entries if entry.reference])
                gone = _covered(active, item.tools.remove) if item.tools.replace is None else active
                active = {name: tool for name, tool in active.items() if name not in gone}
            known |= added
            active |= added
        check_tool_count(known)
        return active

    def _to_chat(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "for log-probabilities, use /v1/chat/completions")
        messages = as_messages([item for item in self.input if isinstance(item, Item)])
        if self.instructions:
            messages.insert(0, MessageInput(role="system", content=self.instructions))
        if self.reasoning.context == "current_turn":
            asked = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
            forget_thoughts(messages[:asked], kept_turns=0)
        updates = [item for item in reversed(self.input) if isinstance(item, _Update)]
        newest_first: list[_Update | ResponsesRequest] = [*updates, self]
        efforts = (each.reasoning.effort for each in newest_first)
        format_ = next((each.text.format for each in newest_first if each.text.format), None)
        choice = self.tool_choice
        return self._chat(
            messages=messages,
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            tools=[offered.tool.to_chat(name) for name, offered in self.offered.items()],
            tool_choice=choice if isinstance(choice, str) else choice.to_chat(),
            reasoning_effort=next(filter(None, efforts), None),
            response_format=format_ and format_.to_chat(),
            verbosity=self.text.verbosity,
        )


def _by_name(tools: Iterable[Tool]) -> dict[str, OfferedTool]:
    return {name: offered for tool in tools for name, offered in tool.offered()}


def _covered(
    tools: Mapping[str, OfferedTool], references: Iterable[_Reference]
) -> dict[str, OfferedTool]:
    named = {(r.type == "namespace", flat_name(r.namespace, r.name)) for r in references}
    return {
        name: tool
        for name, tool in tools.items()
        if (False, name) in named or (True, tool.namespace) in named
    }
