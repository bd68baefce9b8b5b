"""The fields of a request that give its answer a shape: JSON, a pattern, a choice or a grammar."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shunter.chat.markup.grammar import Grammar, either, literal, regex
from shunter.chat.tools import Schema
from shunter.chat.validation import MAX_JSON_DEPTH, Input, nests_too_deeply

MAX_CHOICE_STRINGS = 16_384
MAX_SOURCE_LENGTH = 65_536
"""Of a pattern or a grammar, whose time to compile can grow with the square of its length."""


def _parsed(schema: object) -> object:
    if not isinstance(schema, str):
        return schema
    try:
        parsed = json.loads(schema)
    except RecursionError:
        parsed = None
    if parsed is None or nests_too_deeply(parsed):
        raise ValueError(f"it must be a JSON object that nests at most {MAX_JSON_DEPTH} deep")
    return parsed


_SchemaOrText = Annotated[Schema, BeforeValidator(_parsed, json_schema_input_type=Schema | str)]
_Source = Annotated[str, Field(max_length=MAX_SOURCE_LENGTH)]
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICE_STRINGS, fail_fast=True)]


class Shape(Input):
    """Exactly one of these."""

    json_: _SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    choice: _Choices | None = None
    grammar: _Source | None = None
    """Lark or GBNF."""

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        given = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in given) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def rule(self, grammar: Grammar) -> str:
        """Raises `ValueError` for a grammar that cannot be read."""
        if self.regex is not None:
            return regex(self.regex)
        if self.choice is not None:
            return grammar.lexeme(either(map(literal, self.choice)))
        if self.grammar is not None:
            return grammar.lark(_as_lark(self.grammar))
        return grammar.json({"type": "object"} if self.json_ is None else self.json_)


class _NamedSchema(Input):
    schema_: Schema = Field(default={}, alias="schema")


class ResponseFormat(Input):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is required")
        return self


class ShapeOptions(Input):
    response_format: ResponseFormat | None = None
    structured_outputs: Shape | None = None
    guided_json: _SchemaOrText | None = None
    """This and the next three are older names for the fields of `structured_outputs`."""
    guided_regex: _Source | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Source | None = None

    @model_validator(mode="after")
    def _check_one_shape(self) -> Self:
        if len(shapes := self.shapes()) > 1:
            raise ValueError(f"{' and '.join(shapes)} exclude each other")
        return self

    def shapes(self) -> Mapping[str, Shape]:
        """By the field that asks for it. A valid request has at most one."""
        asked: dict[str, dict[str, Any]] = {
            f"guided_{name}": {name: value}
            for name in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{name}")) is not None
        }
        match self.response_format:
            case ResponseFormat(type="json_object"):
                asked["response_format"] = {"json_object": True}
            case ResponseFormat(type="json_schema", json_schema=_NamedSchema(schema_=schema)):
                asked["response_format"] = {"json": schema}
        shapes = {name: Shape.model_validate(fields) for name, fields in asked.items()}
        if self.structured_outputs:
            shapes["structured_outputs"] = self.structured_outputs
        return shapes


def _as_lark(source: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark  # Most servers never need the library.

    try:
        return any_to_lark(source)
    except Exception as error:  # The converter raises whatever bad input leads it to.
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None
