"""What `LLM`'s methods take, and the checks that Python's types do not make at run time."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeGuard

from pydantic import ConfigDict

from shunter.generation import GenerationOptions
from shunter.validation import validate


class SamplingParams(GenerationOptions):
    """The HTTP API's fields, with the same defaults. A misspelt one is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: int | None = None
    suffix: str | None = None
    """What follows the answer to a raw prompt, for a code model to fill in the middle."""


Params = SamplingParams | Sequence[SamplingParams] | None
"""One for all the prompts, or one for each."""
RawPrompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class ChatFields(TypedDict, total=False):
    """As in the HTTP API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    context_management: bool | Literal["auto"]


class EmbeddingFields(TypedDict, total=False):
    dimensions: int | None
    normalize: bool | None
    prompt_name: str | None
    input_type: Literal["query", "document"] | None
    add_special_tokens: bool | None
    truncate: bool
    truncate_prompt_tokens: int | None


class RerankFields(TypedDict, total=False):
    instruction: str | None
    raw_scores: bool
    truncate: bool
    truncate_prompt_tokens: int | None
    max_tokens_per_doc: int | None


def known(fields: Mapping[str, object], kind: type, call: str) -> Mapping[str, object]:
    for name in fields.keys() - kind.__annotations__.keys():
        raise TypeError(f"{call} has no argument {name!r}")
    return fields


def checked(params: object) -> SamplingParams:
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise wrong_type("params", "a SamplingParams", params)
    # `model_copy` checks nothing, and a list or a dict can have been changed since.
    return validate(type(params), {name: getattr(params, name) for name in params.model_fields_set})


def one_for_each(params: Params, count: int) -> list[SamplingParams]:
    if not is_list(params):
        return [checked(params)] * count
    if len(params) != count:
        raise ValueError(f"params must have {count} items, one for each, not {len(params)}")
    return [checked(each) for each in params]


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
