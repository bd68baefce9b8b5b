"""What the dialects share."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import Field

from shunter.chat.inputs import ChatInput
from shunter.chat.validation import Input

Json = dict[str, Any]


class RestatedChat(ChatInput):
    """These APIs' clients shorten their own history, and send the largest limit that they know."""

    limit_is_ceiling: ClassVar[bool] = True


class Dialect(Input):
    """These fields mean what they do in a chat request, which also judges their values."""

    model: Any = None
    """Not checked: a server has one model."""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: Json = Field(default={})
    cache_salt: str | None = None
    conversation_id: str | None = None
    user: str | None = None

    def as_chat(self) -> Json:
        """The body of a `RestatedChat`."""
        shared = {name: getattr(self, name) for name in Dialect.model_fields}
        return {**shared, **self._own_fields_as_chat(), "context_management": False}

    @abstractmethod
    def _own_fields_as_chat(self) -> Json: ...


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
