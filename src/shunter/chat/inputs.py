"""The fields of a request that decide its prompt."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    field_validator,
    model_validator,
)

from shunter.chat.messages import Framing, Message
from shunter.chat.tools import MAX_TOOLS, ToolChoice, ToolInput, ToolUse, tool_use
from shunter.chat.validation import Input, nests_too_deeply
from shunter.vision import Image, ImageUrl

MAX_MESSAGES = 65_536
MAX_PROMPTS = 128

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]

_SWITCHED_OFF = (False, None, "disabled", "off", "none")


class TextPart(Input):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class ImageSource(Input):
    url: str
    """A `data:` URL in base64, or an http or https one if the server allows its host."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """With "low", the image is seen as one tile. The others mean the same."""


class ImagePart(Input):
    type: Literal["image_url"]
    image_url: ImageSource | str

    def to_url(self) -> ImageUrl:
        source = self.image_url
        if isinstance(source, str):
            return ImageUrl(source)
        return ImageUrl(source.url, tiled=source.detail != "low")


def _kind_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else getattr(part, "type", None)
    return "ImagePart" if kind in ("image_url", "input_image", "image") else "TextPart"


ContentPart = Annotated[
    Annotated[TextPart, Tag("TextPart")] | Annotated[ImagePart, Tag("ImagePart")],
    Discriminator(_kind_of_part),
]


class FunctionCall(Input):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def for_template(self) -> dict[str, Any]:
        """Templates expect an object. A model's broken JSON must not block every later turn."""
        arguments = self.arguments
        if isinstance(arguments, str):
            try:
                parsed = orjson.loads(arguments or "{}")
            except orjson.JSONDecodeError:
                parsed = None
            usable = isinstance(parsed, dict) and not nests_too_deeply(parsed)
            arguments = parsed if usable else {"arguments": arguments}
        return {"name": self.name, "arguments": arguments}


class ToolCall(Input):
    id: str = ""
    function: FunctionCall


class MessageInput(Input):
    role: Literal["system", "developer", "user", "assistant", "tool"] = "user"
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    """Neighbouring texts are joined by newlines. A special token is plain text here."""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def to_message(self, images: Iterator[Image]) -> Message:
        """Takes the next of `images` for each image part."""
        role = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str):
            return Message(role, self.content, self._extras())
        parts = [part.text if isinstance(part, TextPart) else next(images) for part in self.content]
        return Message(role, "", self._extras()).with_parts(parts, separator="\n")

    def _extras(self) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self.name:
            extras["name"] = self.name
        if self.tool_call_id:
            extras["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            extras["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in self.tool_calls
            ]
        if reasoning := self.reasoning_content or self.reasoning:
            extras["reasoning_content"] = extras["reasoning"] = reasoning
        return extras


class PromptInput(Input):
    max_tokens: int | None = Field(default=None, ge=0)
    """The most tokens to generate for each choice."""
    max_completion_tokens: int | None = Field(default=None, ge=0)
    """Wins over `max_tokens`."""
    cache_salt: str | None = None
    """The first of `cache_salt`, `conversation_id` and `user` names the prefix cache's scope."""
    conversation_id: str | None = None
    user: str | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class RawInput(PromptInput):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    """Text or token ids, or a list of either. Special tokens in text are parsed."""
    add_special_tokens: bool | None = None
    """Whether text gets the tokenizer's start and end tokens. By default, as the model wants."""

    @field_validator("prompt")
    @classmethod
    def _limit_prompts(cls, prompt: Any) -> Any:
        if len(_as_prompts(prompt)) > MAX_PROMPTS:
            raise ValueError(f"a request can hold at most {MAX_PROMPTS} prompts")
        return prompt

    @property
    def prompts(self) -> list[str | list[int]]:
        return _as_prompts(self.prompt)


class ChatInput(PromptInput):
    meaningful_nulls = ("context_management",)
    limit_is_ceiling: ClassVar[bool] = False
    """The output limit gives way to the prompt, instead of needing room beside it."""

    messages: list[MessageInput] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    context_management: Annotated[
        bool,
        BeforeValidator(
            lambda value: value not in _SWITCHED_OFF, json_schema_input_type=bool | str | None
        ),
    ] = True
    """With false, null, "disabled", "off" or "none", an overlong chat is refused, not shortened."""
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False
    add_special_tokens: bool = False
    tools: list[ToolInput] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    """With "none", the model is not shown the tools."""
    parallel_tool_calls: bool = True
    documents: Objects | None = None
    reasoning_effort: str | None = None
    """The value "none" turns thinking off. Any other turns it on, and reaches the template."""
    enable_thinking: bool | None = None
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

    def images(self) -> list[tuple[int, int, ImagePart]]:
        """Each with the index of its message, and its own in that message."""
        return [
            (i, j, part)
            for i, message in enumerate(self.messages)
            if not isinstance(message.content, str)
            for j, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        ]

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
        variables = {**defaults, **given, **self.chat_template_kwargs}
        return Framing(prompted, self.continue_final_message, variables)


def _as_prompts(prompt: Any) -> list[Any]:
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_one else list(prompt)
