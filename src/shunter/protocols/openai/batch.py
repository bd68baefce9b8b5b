"""`/v1/batch`: many requests in one call, in the server's shape or in its SDK's."""

from contextlib import AbstractContextManager
from typing import NamedTuple, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from shunter import errors
from shunter.chat.content import MessageInput
from shunter.chat.inputs import MAX_PROMPTS, ChatOptions, PromptInput
from shunter.errors import RequestError, unsupported
from shunter.protocols.dialect import Dialect
from shunter.protocols.openai.chat import ChatCompletion, ChatCompletionRequest, ChatWriter
from shunter.protocols.openai.common import OpenAIRequest, OpenAIWriter
from shunter.protocols.openai.completions import Completion, CompletionRequest, CompletionWriter
from shunter.protocols.writer import Served
from shunter.validation import Json

Item = CompletionRequest | ChatCompletionRequest

_SHORTHANDS = {"prompts": "prompt", "conversations": "messages"}
"""Lists whose items differ only in that field."""


class RequestBatch(PromptInput, OpenAIRequest):
    """The other fields apply to the requests that leave them out."""

    requests: list[Item] = Field(min_length=1, max_length=MAX_PROMPTS)
    """One that has `messages` is a chat."""


class PromptBatch(PromptInput, OpenAIRequest):
    """The other fields apply to every prompt."""

    prompts: list[str] = Field(min_length=1, max_length=MAX_PROMPTS)


class ConversationBatch(ChatOptions, OpenAIRequest):
    """The other fields, which are a chat's, apply to every conversation."""

    conversations: list[list[MessageInput]] = Field(min_length=1, max_length=MAX_PROMPTS)


class Outcome(TypedDict):
    index: int
    result: NotRequired[Completion | ChatCompletion]
    error: NotRequired[str]


class Responses(TypedDict):
    responses: list[Outcome]


class Results(TypedDict):
    results: list[Completion | ChatCompletion]


class Batch(NamedTuple):
    field: str
    """The one that listed them: `requests`, `prompts` or `conversations`."""
    requests: list[Item]

    @property
    def has_grammar(self) -> bool:
        return any(request.has_grammar for request in self.requests)


def read_batch(dialect: Dialect, body: Json) -> Batch:
    given = [name for name in ("requests", *_SHORTHANDS) if body.get(name) is not None]
    field, *others = given or ["requests"]
    if others:
        raise RequestError(f"{field} and {others[0]} exclude each other", param=others[0])
    items = body.get(field)
    if not isinstance(items, list) or not 1 <= len(items) <= MAX_PROMPTS:
        raise RequestError(f"{field} must be a list of 1 to {MAX_PROMPTS} items", param=field)
    batch = Batch(field, [])
    for index, item in enumerate(items):
        own = {_SHORTHANDS[field]: item} if field in _SHORTHANDS else item
        with blaming(index):
            if not isinstance(own, dict):
                raise RequestError("it must be an object", param=field)
            shared = {name: value for name, value in body.items() if own.get(name) is None}
            batch.requests.append(_read_item(dialect, own | shared))
    return batch


def _read_item(dialect: Dialect, fields: Json) -> Item:
    item: Item
    if fields.get("messages") is None:
        item = dialect.validate(CompletionRequest, fields)
    elif fields.get("prompt") is None:
        item = dialect.validate(ChatCompletionRequest, fields)
    else:
        raise RequestError("prompt and messages exclude each other", param="messages")
    if item.stream:
        raise unsupported("stream", "a batch is answered in one document")
    return item


def writer_for(served: Served, request: Item) -> OpenAIWriter:
    if isinstance(request, ChatCompletionRequest):
        return ChatWriter(served, request)
    return CompletionWriter(served, request)


def blaming(index: int) -> AbstractContextManager[None]:
    return errors.blaming(f"Request {index}")
