"""The messages of a chat request, and their parts."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from shunter.chat.messages import Message, Part, Role
from shunter.chat.tools import CUSTOM_INPUT
from shunter.validation import Input, Json, nests_too_deeply, require_either
from shunter.vision import Image, ImageUrl

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
Detail = Literal["auto", "low", "high", "original"]
PartType = Annotated[str, Field(pattern=r"^\w{1,64}$")]


def as_text(value: object) -> str:
    """For the result of a tool that has a shape of its own. Only its makers can read a cipher."""
    return value if isinstance(value, str) else json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: object) -> object:
    match value:
        case {"type": "base64" | "computer_screenshot" as kind}:
            return f"[{kind} omitted]"
        case dict():
            return {k: _readable(v) for k, v in value.items() if not k.startswith("encrypted_")}
        case list():
            return list(map(_readable, value))
    return value


class TextPart(Input):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class RefusalPart(Input):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThoughtPart(Input):
    type: Literal["thinking"]
    text: Annotated[str, BeforeValidator(as_text)] = Field(alias="thinking")


class ToolPart(Input):
    """Anthropic's block for a call or its result, which some clients put in a chat."""

    model_config = ConfigDict(extra="allow")

    type: Literal["tool_use", "tool_result"]

    @property
    def text(self) -> str:
        return as_text(self.model_dump())


class ImageSource(Input):
    url: str
    """A `data:` URL in base64, or an http or https one if the server allows its host."""
    detail: Detail = "auto"
    """With "low", the image is seen as one tile. The others mean the same."""


class ImagePart(Input):
    type: Literal["image_url"]
    image_url: ImageSource | str

    @classmethod
    def of(cls, url: str, detail: Detail = "auto") -> Self:
        return cls(type="image_url", image_url=ImageSource(url=url, detail=detail))

    def to_url(self, *, optional: bool = False) -> ImageUrl:
        source = self.image_url
        if isinstance(source, str):
            return ImageUrl(source, optional=optional)
        return ImageUrl(source.url, source.detail != "low", optional)


class UnreadPart(Input):
    """A file, audio, video or anything else that no model here reads."""

    type: PartType


def _kind_of_part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return type(part).__name__ if isinstance(part, Input) else "TextPart"
    match part.get("type"):
        case "image_url" | "input_image" | "image":
            return "ImagePart"
        case "refusal":
            return "RefusalPart"
        case "thinking":
            return "ThoughtPart"
        case "tool_use" | "tool_result":
            return "ToolPart"
        case None | "text" | "input_text" | "output_text":
            return "TextPart"
    # Text under a misspelt type is an error, and must not pass for an attachment.
    return "TextPart" if "text" in part else "UnreadPart"


ContentPart = Annotated[
    Annotated[TextPart, Tag("TextPart")]
    | Annotated[RefusalPart, Tag("RefusalPart")]
    | Annotated[ThoughtPart, Tag("ThoughtPart")]
    | Annotated[ToolPart, Tag("ToolPart")]
    | Annotated[ImagePart, Tag("ImagePart")]
    | Annotated[UnreadPart, Tag("UnreadPart")],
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
    """Or `custom`, with a `name` and an `input`."""

    @classmethod
    def of(cls, id_: str, name: str, arguments: str | dict[str, Any]) -> Self:
        return cls(id=id_, function=FunctionCall(name=name, arguments=arguments))

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        require_either(schema, "function", "custom")

    @model_validator(mode="before")
    @classmethod
    def _restate_custom(cls, data: Any) -> Any:
        match data:
            case {"custom": {"name": name, **call}}:
                arguments = {CUSTOM_INPUT: call.get("input", "")}
                return {**data, "function": {"name": name, "arguments": arguments}}
        return data


def _unless_nameless(call: object) -> object:
    """Some clients fill in the older field with an empty call."""
    return None if isinstance(call, Mapping) and call.get("name") in (None, "") else call


class MessageInput(Input):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = "user"
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    """Neighbouring texts are joined by newlines. A special token is plain text here."""
    refusal: str = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    function_call: Annotated[FunctionCall | None, BeforeValidator(_unless_nameless)] = None
    """A call in the shape that came before `tool_calls`."""
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        """A reply that only calls tools is sent back as it came."""
        schema["properties"]["content"]["anyOf"].append({"type": "null"})

    def to_message(self, images: Iterator[Image | None]) -> Message:
        """Takes the next of `images` for each image part. None stands for one that is left out."""
        role = _ROLES[self.role]
        if isinstance(self.content, str):
            return Message(role, self.content or self.refusal, self._extras())
        said = [part for part in self.content if not isinstance(part, ThoughtPart)]
        parts = [_shown(part, images) for part in said] or [self.refusal]
        return Message(role, "", self._extras()).with_parts(parts, separator="\n")

    def _extras(self) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self.name:
            extras["name"] = self.name
        if self.tool_call_id:
            extras["tool_call_id"] = self.tool_call_id
        calls = self.tool_calls
        if not calls and self.function_call:
            calls = [ToolCall(function=self.function_call)]
        if calls:
            extras["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in calls
            ]
        parts = () if isinstance(self.content, str) else self.content
        thoughts = "".join(part.text for part in parts if isinstance(part, ThoughtPart))
        if reasoning := self.reasoning_content or self.reasoning or thoughts:
            extras["reasoning_content"] = extras["reasoning"] = reasoning
        return extras


def _shown(part: ContentPart, images: Iterator[Image | None]) -> Part:
    if isinstance(part, ImagePart):
        return next(images) or _note("image")
    return _note(part.type) if isinstance(part, UnreadPart) else part.text


def _note(kind: str) -> str:
    return f"[{kind.removeprefix('input_').removesuffix('_url')} omitted: it cannot be read here]"
