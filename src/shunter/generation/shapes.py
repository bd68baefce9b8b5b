"""The fields of a request that give its answer a shape: JSON, a pattern, a choice or a grammar."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from shunter.chat.markup.grammar import MAX_SOURCE_LENGTH, Grammar, either, literal, regex
from shunter.chat.tools import Schema
from shunter.validation import MAX_JSON_DEPTH, Input, nests_too_deeply

MAX_CHOICE_STRINGS = 16_384

_GIVE_ONE = "give exactly one of json, json_object, regex, choice and grammar"
_WRAPPER_FIELDS = {"name", "description", "strict"}
_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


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
    """Exactly one of the first five. The others adjust JSON."""

    # A field that is not known here would leave the answer otherwise than it was asked for.
    model_config = ConfigDict(extra="forbid")

    json_: _SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    choice: _Choices | None = None
    grammar: _Source | None = None
    """Lark or GBNF."""
    whitespace_pattern: _Source | None = None
    """What may come between JSON's tokens."""
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    """An object that lists properties has no others, unless its schema says otherwise."""
    disable_fallback: bool = False
    """Always so: there is no other way to enforce a shape than the first."""

    @model_validator(mode="before")
    @classmethod
    def _check_kind(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("structural_tag") is not None:
            raise ValueError(f"structural_tag is not supported: {_GIVE_ONE}")
        return data

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        given = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in given) != 1:
            raise ValueError(_GIVE_ONE)
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ValueError("disable_any_whitespace and whitespace_pattern exclude each other")
        return self

    def holding(self, schema: Schema) -> Self:
        return self.model_copy(update={"json_": schema})

    def rule(self, grammar: Grammar) -> str:
        """Raises `ValueError` for a grammar that cannot be read."""
        if self.regex is not None:
            return regex(self.regex)
        if self.choice is not None:
            return grammar.lexeme(either(map(literal, self.choice)))
        if self.grammar is not None:
            return grammar.lark(_as_lark(self.grammar))
        space = "" if self.disable_any_whitespace else self.whitespace_pattern
        return grammar.json({"type": "object"} if self.json_ is None else self.json_, space=space)


class _NamedSchema(Input):
    schema_: _SchemaOrText | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, data: Any) -> Any:
        """Clients also put the schema itself in this place."""
        if isinstance(data, Mapping) and "schema" not in data:
            given = {key for key, value in data.items() if value is not None}
            if given & {"json_schema", "parameters"}:
                raise ValueError("the schema belongs in its field named schema")
            if given - _WRAPPER_FIELDS:
                return {"schema": dict(data)}
        return data


class ResponseFormat(Input):
    model_config = Shape.model_config

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None
    schema_: _SchemaOrText | None = Field(default=None, alias="schema")
    """Instead of `json_schema.schema`."""

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if data.get("type") == "structural_tag":
            raise ValueError("structural_tag is not supported. Use tools, or a grammar")
        return {key: value for key, value in data.items() if key not in _WRAPPER_FIELDS}

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError("json_schema is required")
        if self.schema_ and self.json_schema and self.json_schema.schema_:
            raise ValueError("schema and json_schema exclude each other")
        if self.type == "text" and self.asked_schema():
            raise ValueError("a schema needs the type json_schema or json_object")
        return self

    def asked_schema(self) -> Schema | None:
        return self.schema_ or (self.json_schema.schema_ if self.json_schema else None)


class ShapeOptions(Input):
    response_format: ResponseFormat | None = None
    structured_outputs: Shape | None = None
    guided_json: _SchemaOrText | None = None
    """This and the next three are older names for the fields of `structured_outputs`."""
    guided_regex: _Source | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Source | None = None
    json_schema: _SchemaOrText | Literal[""] | None = None
    """llama-server's name for a schema. An empty one is any object."""
    grammar: _Source | None = None
    """llama-server's name for a grammar. An empty one is none."""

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
        if self.grammar:
            asked["grammar"] = {"grammar": self.grammar}
        if isinstance(self.json_schema, dict):
            asked["json_schema"] = _instance(_unwrapped(self.json_schema))
        if (format_ := self.response_format) and format_.type != "text":
            schema = format_.asked_schema()
            # Beside a schema, a format without one only repeats that the answer is JSON.
            if schema or "json_schema" not in asked:
                asked["response_format"] = _instance(schema)
        shapes = {name: Shape.model_validate(fields) for name, fields in asked.items()}
        if self.structured_outputs:
            shapes["structured_outputs"] = self.structured_outputs
        return shapes


def _unwrapped(schema: Schema) -> Schema:
    """`schema` is no keyword, so a wrapper that was taken for a schema would allow anything."""
    inner = schema.get("schema")
    return inner if isinstance(inner, dict) else schema


def _instance(schema: Schema | None) -> dict[str, Any]:
    return {"json": schema} if schema else {"json_object": True}


def _as_lark(source: str) -> str:
    # Most servers never need the library.
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(source):
        return source
    try:
        return gbnf_to_lark(_ESCAPE.sub(_unescaped, source))
    except Exception as error:  # The converter raises whatever bad input leads it to.
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None


def _unescaped(escape: re.Match[str]) -> str:
    """The converter drops a code's leading zeros, which joins it to any digits that follow."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 128 else chr(code)
