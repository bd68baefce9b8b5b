"""What the dialects share."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from shunter.chat.inputs import ChatInput
from shunter.chat.unsupported import refuse
from shunter.chat.validation import Input

Json = dict[str, Any]

_NOT_IN_REPLIES = {"n": 1, "n_cmpl": 1, "logprobs": 0, "top_logprobs": 0, "n_probs": 0}
"""What these dialects' replies have no place for, each with the most that can be asked."""


class RestatedChat(ChatInput):
    """These APIs' clients shorten their own history, and send the largest limit that they know."""

    limit_is_ceiling: ClassVar[bool] = True


class Dialect(Input):
    """Any field of a chat request can be added, and means what it does there."""

    model_config = ConfigDict(extra="allow")

    model: Any = None
    """Not checked: a server has one model."""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    metadata: Json = Field(default={})
    """Its `user_id` is part of the prefix cache's scope."""

    def as_chat(self) -> Json:
        """The body of a `RestatedChat`, which also judges the added fields."""
        added = self.model_extra or {}
        for name, most in _NOT_IN_REPLIES.items():
            if added.get(name) not in (None, 0, most):
                refuse(name, "use /v1/chat/completions")
        shared = {name: getattr(self, name) for name in Dialect.model_fields}
        own = {name: v for name, v in self._own_fields_as_chat().items() if v is not None}
        return {**added, **shared, **own, "context_management": False}

    @abstractmethod
    def _own_fields_as_chat(self) -> Json:
        """None for each that the request leaves open."""


def forget_thoughts(messages: Sequence[Json], kept_turns: int) -> None:
    """Of all but the newest turns that have any. A turn begins with a user's message."""
    thought = False
    for message in reversed(messages):
        if message["role"] == "user":
            kept_turns, thought = kept_turns - thought, False
        elif kept_turns > 0:
            thought |= bool(message.get("reasoning"))
        else:
            message.pop("reasoning", None)


def call_of(id_: object, name: object, arguments: object) -> Json:
    return {"id": id_, "function": {"name": name, "arguments": arguments}}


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


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
