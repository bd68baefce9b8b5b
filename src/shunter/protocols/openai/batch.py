"""`/v1/batch`: many raw requests in one call, in the server's shape or in its SDK's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from shunter.chat.inputs import MAX_PROMPTS, PromptInput
from shunter.errors import RequestError
from shunter.protocols.openai.common import OpenAIRequest
from shunter.protocols.openai.completions import Completion, CompletionRequest
from shunter.validation import Input, Json


class RequestBatch(Input):
    requests: list[CompletionRequest] = Field(min_length=1, max_length=MAX_PROMPTS)


class PromptBatch(PromptInput, OpenAIRequest):
    """The other fields apply to every prompt."""

    prompts: list[str] = Field(min_length=1, max_length=MAX_PROMPTS)


class Outcome(TypedDict):
    index: int
    result: NotRequired[Completion]
    error: NotRequired[str]


class Responses(TypedDict):
    responses: list[Outcome]


class Results(TypedDict):
    results: list[Completion]


class Batch(NamedTuple):
    field: str
    """The one that listed them: `requests` or `prompts`."""
    requests: list[CompletionRequest]

    @property
    def has_grammar(self) -> bool:
        return any(request.has_grammar for request in self.requests)


def read_batch(body: Json, read: Callable[[Json], CompletionRequest]) -> Batch:
    field = "prompts" if "prompts" in body and "requests" not in body else "requests"
    items = body.get(field)
    if not isinstance(items, list) or not 1 <= len(items) <= MAX_PROMPTS:
        raise RequestError(f"{field} must be a list of 1 to {MAX_PROMPTS} items", param=field)
    batch = Batch(field, [])
    for index, item in enumerate(items):
        with blaming(index):
            if field == "requests" and not isinstance(item, dict):
                raise RequestError("it must be an object", param=field)
            batch.requests.append(read({**body, "prompt": item} if field == "prompts" else item))
    return batch


@contextmanager
def blaming(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        message = f"Request {index}: {error}"
        raise RequestError(message, param=error.param, code=error.code) from None
