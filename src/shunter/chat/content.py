"""The messages of a chat request, and their parts."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Field, Tag, model_validator

from shunter.chat.messages import Message, Part, Role
from shunter.chat.tools import CUSTOM_INPUT
from shunter.chat.validation import Input, nests_too_deeply
from shunter.vision import Image, ImageUrl

_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class TextPart(Input):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class RefusalPart(Input):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageSource(Input):
    url: str
    """A `data:` URL in base64, or an http or https one if the server allows its host."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """With "low", the image is seen as one tile. The others mean the same."""


class ImagePart(Input):
    type: Literal["image_url"]
    image_url: ImageSource | str

    def to_url(self, *, optional: bool = False) -> ImageUrl:
        source = self.image_url
        if isinstance(source, str):
            return ImageUrl(source, optional=optional)
        return ImageUrl(source.url, source.detail != "low", optional)


class UnreadPart(Input):
    """A file, audio, video or anything else that no model here reads."""

    type: str = Field(pattern=r"^\w{1,64}$")


def _kind_of_part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return type(part).__name__ if isinstance(part, Input) else "TextPart"
    match part.get("type"):
        case "image_url" | "input_image" | "image":
            return "ImagePart"
        case "refusal":
            return "RefusalPart"
        case None | "text" | "input_text" | "output_text":
            return "TextPart"
    # Text under a misspelt type is an error, and must not pass for an attachment.
    return "TextPart" if "text" in part else "UnreadPart"


ContentPart = Annotated[
    Annotated[TextPart, Tag("TextPart")]
    | Annotated[RefusalPart, Tag("RefusalPart")]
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

    @model_validator(mode="before")
    @classmethod
    def _restate_custom(cls, data: Any) -> Any:
        match data:
            case {"custom": {"name": name, **call}}:
                arguments = {CUSTOM_INPUT: call.get("input", "")}
                return {**data, "function": {"name": name, "arguments": arguments}}
        return data


class MessageInput(Input):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = "user"
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    """Neighbouring texts are joined by newlines. A special token is plain text here."""
    refusal: str = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    function_call: FunctionCall | None = None
    """A call in the shape that came before `tool_calls`."""
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def to_message(self, images: Iterator[Image | None]) -> Message:
        """Takes the next of `images` for each image part. None stands for one that is left out."""
        role = _ROLES[self.role]
        if isinstance(self.content, str):
            return Message(role, self.content or self.refusal, self._extras())
        parts = [_shown(part, images) for part in self.content] or [self.refusal]
        return Message(role, "", self._extras()).with_parts(parts, separator="\n")

    def _extras(self) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if self.name:
            extras["name"] = self.name
        if self.tool_call_id:
            extras["tool_call_id"] = self.tool_call_id
        if calls := self.tool_calls or (
            self.function_call and [ToolCall(function=self.function_call)]
        ):
            extras["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in calls
            ]
        if reasoning := self.reasoning_content or self.reasoning:
            extras["reasoning_content"] = extras["reasoning"] = reasoning
        return extras


def _shown(part: ContentPart, images: Iterator[Image | None]) -> Part:
    if isinstance(part, ImagePart):
        return next(images) or _note("image")
    return _note(part.type) if isinstance(part, UnreadPart) else part.text


def _note(kind: str) -> str:
    return f"[{kind.removeprefix('input_').removesuffix('_url')} omitted: it cannot be read here]"
