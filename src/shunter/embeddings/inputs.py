"""The fields of a request that decide its vectors or scores."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, field_validator
from typing_extensions import TypedDict

from shunter.chat.inputs import ScopeInput, TokenIds

Texts = Annotated[list[str | TokenIds], Field(min_length=1, fail_fast=True)]


class SentDocument(TypedDict):
    text: str


def _switch(value: object) -> object:
    """Cohere's clients say where to cut."""
    return {"END": True, "NONE": False}.get(value, value) if isinstance(value, str) else value


def _text_of(document: object) -> object:
    """Any other field would go unread."""
    if isinstance(document, dict) and document.keys() != {"text"}:
        raise ValueError('a document is a string, or an object with only "text"')
    return document["text"] if isinstance(document, dict) else document


class PooledInput(ScopeInput):
    truncate: Annotated[
        StrictBool, BeforeValidator(_switch, json_schema_input_type=bool | Literal["END", "NONE"])
    ] = Field(default=False, validation_alias=AliasChoices("truncate", "truncation"))
    """Cuts a text that is longer than the window, which is otherwise an error."""
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Cuts each to so many tokens, or with -1 to the window."""
    truncation_side: Literal["right"] = "right"

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("must be positive, or -1 for the window")
        return count


class EmbeddingInput(PooledInput):
    input: Texts
    """One text or list of token ids, or a list of those."""
    dimensions: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    """Keeps the first so many. That suits only a model that was trained for it."""
    normalize: bool | None = Field(
        default=None, validation_alias=AliasChoices("normalize", "normalized")
    )
    """Whether vectors have length 1. By default, as the model says."""
    prompt_name: str | None = None
    """One of the model's prompts, such as `query`, to put before each text."""
    input_type: (
        Literal["query", "search_query", "document", "search_document", "passage"] | None
    ) = None
    """Chooses the model's prompt for queries or for documents, if it has one."""
    add_special_tokens: bool | None = None
    """By default texts get the model's start and end tokens, and ids must have them."""

    @field_validator("input", mode="before", json_schema_input_type=str | TokenIds | Texts)
    @classmethod
    def _listed(cls, value: Any) -> Any:
        ids = isinstance(value, list | tuple) and value and isinstance(value[0], int)
        return [value] if ids or isinstance(value, str) else value


class RerankInput(PooledInput):
    query: str
    documents: list[
        Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | SentDocument)]
    ] = Field(fail_fast=True)
    """Each is a text, or an object with one as its `text`."""
    instruction: str | None = None
    """What relevance means, for a model that takes one."""
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    """Cuts each document to so many tokens, and further if the window needs that."""
    raw_scores: bool = False
    """Gives logits, instead of their sigmoids."""
