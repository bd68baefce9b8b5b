"""The fields of a request that decide its prompt."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    AliasPath,
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from shunter.chat.content import ContentPart, ImagePart, MessageInput
from shunter.chat.messages import Framing
from shunter.chat.tools import MAX_TOOLS, ToolChoice, ToolInput, ToolUse, tool_use
from shunter.validation import Input, Json

MAX_MESSAGES = 65_536
MAX_PROMPTS = 128
MAX_SNIPPETS = 4096

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Verbosity = Literal["low", "medium", "high", "auto", ""]

UNLIMITED = -1
"""As an output limit: as much as the window has room for."""
MAX_TOKENS_NAMES = ("max_tokens", "n_predict", "max_new_tokens")

_SWITCHED_OFF = (False, None, "disabled", "off", "none")


def _context_management(value: object) -> object:
    return value is True if value is True or value in _SWITCHED_OFF else "auto"


def _thinking(value: object) -> object:
    """`thinking.type` has words for its two states."""
    if value in ("enabled", "adaptive", "auto", "between_tools"):
        return True
    return False if value == "disabled" else value


class ScopeInput(Input):
    cache_salt: str | None = None
    """Requests share cached prefixes only if they agree in this, the user and the conversation."""
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] = Field(default={})
    """Its `user_id` names the user too."""
    conversation_id: str | None = None
    session_id: str | None = None
    prompt_cache_key: str | None = None


class PromptInput(ScopeInput):
    max_tokens: int | None = Field(
        default=None, ge=UNLIMITED, validation_alias=AliasChoices(*MAX_TOKENS_NAMES)
    )
    """The most tokens to generate for each choice, or -1 for all that fit.

    Also `n_predict` and `max_new_tokens`.
    """
    max_completion_tokens: int | None = Field(default=None, ge=UNLIMITED)
    """Wins over `max_tokens`."""

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class RawInput(PromptInput):
    usual_limit: ClassVar[int] = 16
    """The output limit if neither the request nor the model has one. This is OpenAI's."""

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    """Text or token ids, or a list of either. Special tokens in text are parsed."""
    add_special_tokens: bool | None = None
    """Whether text gets the tokenizer's start and end tokens. By default, as the model wants."""
    suffix: str = ""
    """What follows the answer. With it, a code model fills in the middle, and all text is plain."""

    @field_validator("prompt")
    @classmethod
    def _limit_prompts(cls, prompt: Any) -> Any:
        if len(_as_prompts(prompt)) > MAX_PROMPTS:
            raise ValueError(f"a request can hold at most {MAX_PROMPTS} prompts")
        return prompt

    @property
    def prompts(self) -> list[str | list[int]]:
        return _as_prompts(self.prompt)


class Snippet(Input):
    text: str
    filename: str = "tmp"


class InfillInput(PromptInput):
    """Special tokens are plain text in all of it."""

    input_prefix: str
    prompt: str = ""
    """The end of the prefix. Editors send the cursor's line here."""
    input_suffix: str
    input_extra: list[Snippet] = Field(default=[], max_length=MAX_SNIPPETS, fail_fast=True)
    """Pieces of other files, oldest first."""


class ChatOptions(PromptInput):
    """What a chat has in every dialect, apart from its messages and tools."""

    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False
    add_special_tokens: bool = False
    parallel_tool_calls: bool = True
    documents: Objects | None = None
    reasoning_effort: str | None = Field(
        default=None,
        validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort")),
    )
    """The value "none" turns thinking off. Any other turns it on, and reaches the template."""
    enable_thinking: Annotated[bool | None, BeforeValidator(_thinking)] = Field(
        default=None,
        validation_alias=AliasChoices(
            "enable_thinking", AliasPath("thinking", "type"), AliasPath("reasoning", "enabled")
        ),
    )
    verbosity: Verbosity = "medium"
    """With "low" and "high", a sentence is added to the system text."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """More variables for the chat template."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_templates(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("chat_template"):
            raise ValueError("chat_template cannot be set by a request; use --chat-template")
        return data

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message exclude each other")
        return self


class ChatInput(ChatOptions):
    meaningful_nulls = ("context_management",)
    limit_is_ceiling: ClassVar[bool] = False
    """The output limit always gives way to the prompt, and 0 only fills the prefix cache."""

    messages: list[MessageInput] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    """Only a model that can begin from nothing, as MonarchSLM does, needs none."""
    context_management: Annotated[
        bool | Literal["auto"],
        BeforeValidator(_context_management, json_schema_input_type=bool | str | None),
    ] = "auto"
    """By default an overlong chat loses only old turns. With true, any message can be cut.

    With false, null, "disabled", "off" or "none", an overlong chat is refused, not shortened.
    """
    tools: list[ToolInput] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    """With "none", the model is not shown the tools."""

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        super().amend_schema(schema)
        messages = schema["properties"].pop("messages") | {"minItems": 1}
        messages.pop("default", None)
        schema["properties"] = {"messages": messages} | schema["properties"]
        schema["required"] = ["messages"]

    def parts(self) -> Iterator[tuple[int, int, ContentPart]]:
        """Each with the index of its message, and its own in that message."""
        for i, message in enumerate(self.messages):
            if not isinstance(message.content, str):
                yield from ((i, j, part) for j, part in enumerate(message.content))

    def images(self) -> list[tuple[int, int, ImagePart]]:
        return [(i, j, part) for i, j, part in self.parts() if isinstance(part, ImagePart)]

    def must_be_read(self, index: int) -> bool:
        """Whether a message's attachment that cannot be read is an error, and not just left out.

        Only a user's newest question can be asked again without it. Whatever else is refused stays
        in the history and fails every later request, as does all that is sent by an agent.
        """
        roles = [message.role for message in self.messages[-2:]]
        is_question = index == len(self.messages) - 1 and roles[-1] == "user"
        return is_question and "tool" not in roles and not self.tools

    @property
    def custom_tools(self) -> set[str]:
        """The names of those that take free text."""
        return {tool.function.name for tool in self.tools if tool.type == "custom"}

    def tool_use(self) -> ToolUse:
        return tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)

    def framing(self, defaults: Mapping[str, Any]) -> Framing:
        tools = [] if self.tool_choice == "none" else self.tools
        effort, thinking = self.reasoning_effort, self.enable_thinking
        if effort and thinking is None:
            thinking = effort != "none"
        named = {
            "tools": [tool.function.for_template() for tool in tools] or None,
            "documents": self.documents or None,
            "reasoning_effort": None if effort == "none" else effort,
            "enable_thinking": thinking,
        }
        given = {name: value for name, value in named.items() if value is not None}
        prompted = self.add_generation_prompt is not False and not self.continue_final_message
        if effort == "none":
            defaults = {name: v for name, v in defaults.items() if name != "reasoning_effort"}
        variables = {**defaults, **given, **self.chat_template_kwargs}
        return Framing(prompted, self.continue_final_message, variables, self.verbosity)


def _as_prompts(prompt: Any) -> list[Any]:
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_one else list(prompt)
