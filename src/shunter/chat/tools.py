"""The tools that a request offers, and what it demands of their use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AliasChoices, Field, model_validator
from pydantic_core import from_json

from shunter.errors import RequestError
from shunter.validation import Input, Json, require_either

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256

Schema = dict[str, Any]
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
ToolName = Annotated[str, Field(pattern=f"^[A-Za-z0-9_.:/-]{{1,{MAX_NAME_LENGTH}}}$")]
"""No format has to quote these characters."""
Mode = Literal["none", "auto", "required"]
CUSTOM_INPUT = "input"
"""A custom tool takes free text. The model sees a function with this one parameter."""


class Tool(Input):
    name: ToolName
    description: str = ""
    parameters: Schema = Field(default=NO_PARAMETERS)
    strict: bool = False
    """Its arguments always follow the schema, which must then be one that can be enforced."""

    def for_template(self) -> dict[str, Any]:
        """Some templates fail without a description."""
        shown = {"name", "description"} | (self.model_fields_set & {"parameters"})
        return {"type": "function", "function": self.model_dump(include=shown)}


class ToolInput(Input):
    type: Literal["function", "custom"] = "function"
    function: Tool
    custom: object = None
    """What a custom tool has instead: a `name`, a `description` and a `format`."""

    @property
    def syntax(self) -> str | None:
        """Of a custom tool's grammar, if it has one."""
        return _grammar(self.custom)[0] if self.type == "custom" else None

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        require_either(schema, "function", "custom")

    @model_validator(mode="before")
    @classmethod
    def _restate_custom(cls, data: Any) -> Any:
        """A regular expression becomes the input's pattern. A Lark grammar can only be shown."""
        match data:
            case {"type": "custom", "custom": {**custom}}:
                syntax, definition = _grammar(custom)
                text = {"type": "string", "description": "Free text"}
                if syntax == "regex":
                    text = {"type": "string", "pattern": f"^(?:{definition})$"}
                elif syntax == "lark":
                    text["description"] = f"Text in this grammar:\n{definition}"
                inputs = {CUSTOM_INPUT: text}
                parameters = {"type": "object", "properties": inputs, "required": [CUSTOM_INPUT]}
                return {**data, "function": {**custom, "parameters": parameters}}
        return data


def _grammar(custom: object) -> tuple[str | None, object]:
    """Its syntax and definition. Chats nest them one level deeper than Responses does."""
    match custom:
        case {"format": {"grammar": {"definition": _} as found} | ({"definition": _} as found)}:
            return "regex" if found.get("syntax") == "regex" else "lark", found["definition"]
    return None, None


class ToolReference(Input):
    name: str


class NamedChoice(Input):
    type: Literal["function", "custom"] = "function"
    function: ToolReference = Field(validation_alias=AliasChoices("function", "custom"))

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(function=ToolReference(name=name))


class AllowedTools(Input):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class SubsetChoice(Input):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Mode | NamedChoice | SubsetChoice


@dataclass(frozen=True, slots=True)
class ToolUse:
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """Those that may be called, by name."""
    required: bool = False
    parallel: bool = True
    enforced: bool = False
    """It takes a grammar. Otherwise the model is trusted."""


def tool_use(offered: Sequence[ToolInput], choice: ToolChoice, parallel: bool) -> ToolUse:
    tools = {tool.function.name: tool.function for tool in offered}
    if len(tools) < len(offered):
        raise RequestError("Two tools have the same name", param="tools")
    match choice:
        case NamedChoice():
            if any(t.syntax == "lark" and t.function.name == choice.function.name for t in offered):
                message = "tool_choice names a custom tool whose Lark grammar cannot be enforced"
                raise RequestError(message, param="tool_choice")
            return ToolUse(_picked(tools, [choice]), required=True, parallel=False, enforced=True)
        case SubsetChoice(allowed_tools=subset):
            required = subset.mode == "required"
            return ToolUse(_picked(tools, subset.tools), required, parallel, enforced=True)
        case "required":
            if not tools:
                raise RequestError(
                    "tool_choice requires a call, but no tool is offered", param="tools"
                )
            return ToolUse(tools, required=True, parallel=parallel, enforced=True)
        case "none":
            return ToolUse(enforced=bool(tools))
    strict = any(tool.function.strict or tool.syntax == "regex" for tool in offered)
    return ToolUse(tools, parallel=parallel, enforced=bool(tools) and (strict or not parallel))


def _picked(tools: Mapping[str, Tool], choices: Sequence[NamedChoice]) -> dict[str, Tool]:
    try:
        return {choice.function.name: tools[choice.function.name] for choice in choices}
    except KeyError:
        message = "tool_choice names a tool that is not in tools"
        raise RequestError(message, param="tool_choice") from None


def arguments_object(arguments: str) -> dict[str, Any]:
    """As much as can be read of arguments that may be unfinished or broken."""
    try:
        parsed = from_json(arguments, allow_partial=True, allow_inf_nan=False)
        orjson.dumps(parsed)  # It refuses very large integers and very deep nesting.
    except (ValueError, TypeError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def custom_input(arguments: str) -> str:
    return str(arguments_object(arguments).get(CUSTOM_INPUT, ""))
