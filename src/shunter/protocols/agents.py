"""What Responses and Messages share. Their clients are agents, which compact by themselves."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from shunter.chat.content import MessageInput
from shunter.chat.inputs import ChatOptions
from shunter.chat.tools import MAX_TOOLS
from shunter.errors import RequestError, unsupported
from shunter.generation import ChatRequest, GenerationOptions
from shunter.protocols.openai.common import WireRequest
from shunter.validation import Json

_NOT_IN_REPLIES = {"n": 1, "n_cmpl": 1, "logprobs": 0, "top_logprobs": 0, "n_probs": 0}
"""What these dialects' replies have no place for, each with the most that can be asked."""


class _AgentChat(ChatRequest):
    limit_is_ceiling = True  # Agents send the largest limit that they know.


class AgentRequest(ChatOptions, WireRequest):
    """It has every field of a chat request too, but for the messages and tools."""

    refused: ClassVar[Mapping[str, str]]
    """The dialect's own fields that cannot be honoured, each with the reason."""

    echo: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_own(cls, body: Any) -> Any:
        if not isinstance(body, Mapping):
            return body
        for name, most in _NOT_IN_REPLIES.items():
            if body.get(name) not in (None, 0, most):
                raise unsupported(name, "use /v1/chat/completions")
        for name, reason in cls.refused.items():
            if body.get(name):
                raise unsupported(name, reason)
        return {name: value for name, value in body.items() if name not in _NOT_IN_REPLIES}

    @classmethod
    def amend_schema(cls, schema: Json) -> None:
        super().amend_schema(schema)
        for name in _NOT_IN_REPLIES:
            schema["properties"].pop(name, None)

    @cached_property
    def typed(self) -> ChatRequest:
        return self._to_chat()

    @abstractmethod
    def _to_chat(self) -> ChatRequest: ...

    def _chat(self, **own: Any) -> ChatRequest:
        """Each of the dialect's `own` values replaces the chat field's, unless it is None."""
        shared = self.model_fields_set & {
            *ChatOptions.model_fields,
            *GenerationOptions.model_fields,
        }
        fields = {name: getattr(self, name) for name in shared}
        fields |= {name: value for name, value in own.items() if value is not None}
        chat = _AgentChat.model_construct(**fields, context_management=False)
        # Only here can the dialect's own fields meet a chat's that they exclude.
        if len(shapes := chat.shapes()) > 1:
            raise RequestError(f"{' and '.join(shapes)} exclude each other")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("add_generation_prompt cannot follow a message that is continued")
        return chat


def check_tool_count(tools: Sized) -> None:
    """A conversation can add tools to the request's own, past the limit of that field."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"A request can define at most {MAX_TOOLS} tools", param="tools")


def forget_thoughts(messages: Sequence[MessageInput], kept_turns: int) -> None:
    """Of all but the newest turns that have any. A turn begins with a user's message."""
    thought = False
    for message in reversed(messages):
        if message.role == "user":
            kept_turns, thought = kept_turns - thought, False
        elif kept_turns > 0:
            thought |= bool(message.reasoning)
        else:
            message.reasoning = None
