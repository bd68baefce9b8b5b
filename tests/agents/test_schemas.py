"""Schemas as libraries write them. Answers are judged by `jsonschema`, Pydantic and `re`."""

import datetime
import enum
import ipaddress
import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from shunter.errors import RequestError
from shunter.generation.schemas.patterns import restated
from shunter.generation.shapes import Shape
from tests.agents.formats import FORMATS
from tests.agents.walks import accepts, admits, compiled, compiler, random_replies, tool

# As Zod 4.1 and Pydantic 2.12 write them.
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
ZOD_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
BOOL = {"type": "boolean"}


def string(**keywords):
    return {"type": "string", **keywords}


def holding(value, **keywords):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], **keywords}


def judge(name, schema, *, strict):
    """Says whether a forced call can have the given arguments."""
    start = compiled(name, tools=tool(schema, strict=strict), tool_choice="required")
    return lambda given: admits(name, start, FORMATS[name].reply("hm", calls=[("book", given)]))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Twig(BaseModel):
    kind: Literal["twig", "stem"] = "twig"
    ends: list[Annotated["Leaf | Twig", Field(discriminator="kind")]] = Field([], max_length=1)


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    "annotation",
    [
        *(Path, bytes, pydantic.SecretStr, pydantic.UUID4, pydantic.Base64Bytes),
        *(datetime.datetime, datetime.date, datetime.time),
        *(ipaddress.IPv6Address, pydantic.IPvAnyInterface),
        dict[Colour, bool],
        dict[pydantic.UUID4, bool],
        dict[Annotated[str, Field(pattern="^x", max_length=3)], bool],
        tuple[bool, Colour],
        Annotated[float, Field(gt=0, lt=1)],
        Annotated[Leaf | Twig, Field(discriminator="kind")],
    ],
    ids=lambda annotation: str(annotation)[:40],
)
def test_pydantic_takes_what_its_schemas_let_through(name, annotation):
    model = pydantic.create_model("Model", v=(annotation, ...))
    schema = model.model_json_schema()
    fields = {"tools": tool(schema, strict=True), "tool_choice": "required"}
    for _, _, ((_, arguments),) in random_replies(name, 4, **fields):
        jsonschema.validate(arguments, schema)
        model.model_validate_json(json.dumps(arguments))


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string(format="email", pattern=ZOD_EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (string(format="duration", pattern=ZOD_DURATION), ["P1W", "PT2M"], ["P", "P1DT"]),
        (string(format="time", pattern=ZOD_TIME), ["09:30"], ["9:30"]),
        (string(pattern=r"^(?=.{1,5}$)\w+(\.\w+)*$"), ["ab.cd"], ["abc.de"]),
        (string(pattern=r"^$|^[^]\/$"), ["", "é/"], ["a", "a/b"]),
        (string(pattern="(?i)^ab$"), ["aB"], ["abc"]),
        (string(format="ends_with", allOf=[{"pattern": "^a"}, {"pattern": "z$"}]), ["az"], ["a"]),
        (string(anyOf=[{"format": "ipv4"}, {"format": "ipv6"}]), ["::1", "1.2.3.4"], ["1.2"]),
        (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
        (string(format="uri"), ["https://u@[::1]:80/a?b=%20#c", "urn:a:b"], ["a b", "//a"]),
        (string(format="fraction"), ["-1/3"], ["1/0"]),
        (string(maxLength=2**53), ["a"], []),
        ({"type": "number", "minimum": -1.8e307, "exclusiveMaximum": 2}, [-5.5], [2]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [7], [-1]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"type": "array", "items": [BOOL], "additionalItems": False}, [[True]], [[True, 1]]),
        ({"type": "array", "items": {"anyOf": [{"not": {}}, BOOL]}}, [[True]], [[1]]),
        ({"type": "array", "uniqueItems": False, "deprecated": True}, [[1, 1]], [1]),
        ({"type": "object", "propertyNames": string()}, [{"a": 1}], [[]]),
        ({"type": "object", "propertyNames": string(minLength=2)}, [{"ab": 1}], [{"a": 1}]),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, [{"a": 1}, {}], [{"b": 1}]),
        ({"oneOf": [{"const": f"v{i}", "title": "t"} for i in range(300)]}, ["v299"], ["v300"]),
        ({"type": "object", "properties": {"$ref": BOOL}}, [{"$ref": True}], [{"$ref": 1}]),
        ({"allOf": [holding(BOOL)], "properties": {"w": BOOL}}, [{"v": True, "w": True}], [{}]),
        ({"anyOf": [{"$ref": "#"}, BOOL]}, [{"v": {"v": True}}], [{"v": 1}]),
        ({"type": "array", "$anchor": "it", "items": {"$ref": "#it"}}, [[[]]], [[1]]),
        ({"type": "array", "$id": "T0", "items": {"$ref": "T0"}}, [[[]]], [[1]]),
        ({"type": "array", "items": {"$ref": "#/properties/v"}}, [[[]]], [[1]]),
    ],
)
def test_a_strict_tool_keeps_to_what_libraries_write(name, schema, good, bad):
    takes = judge(name, holding(schema), strict=True)
    assert [value for value in good + bad if takes({"v": value})] == good


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_tool_whose_whole_schema_is_a_reference_keeps_it(name):
    takes = judge(name, Twig.model_json_schema(), strict=True)
    assert takes({"kind": "stem", "ends": [{"kind": "leaf"}]})
    assert not takes({"kind": "leaf"})


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "awkward",
    [
        {"pattern": r"(a)\1"},
        {"pattern": r"(?<!b)a"},
        {"not": {"const": "b"}},
        {"$ref": "#/nowhere"},
        {"minLength": "one"},
    ],
    ids=str,
)
def test_a_tool_that_is_not_strict_loses_only_the_keyword_at_fault(name, awkward):
    # Properties may be named as keywords are.
    properties = {"not": string(maxLength=2, **awkward), "pattern": string(pattern="^x$")}
    properties["format"] = {"type": "integer", "maximum": 3}
    takes = judge(name, {"properties": properties, "required": list(properties)}, strict=False)
    good = {"not": "aa", "pattern": "x", "format": 3}
    assert takes(good)
    for change in ({"not": "aaa"}, {"pattern": "y"}, {"format": 4}, {"PARAMETER": "VALUE"}):
        assert not takes(good | change)
    assert not takes({"not": "aa", "format": 3})


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (string(pattern=r"(a)\1"), "pattern at #/properties/v:"),
        ({"type": "array", "items": {"contains": BOOL}}, "contains at #/properties/v/items:"),
        ({"type": "object", "propertyNames": {"not": {"const": "a"}}}, "propertyNames at"),
        ({"type": "integer", "minimum": 10**19}, "minimum at"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf needs members that differ"),
        ({"$ref": "https://example.com/schema"}, r"\$ref at"),
    ],
)
def test_a_real_constraint_that_cannot_be_enforced_is_named(schema, named):
    with pytest.raises(RequestError, match=named):
        compiled("generic", {"json": holding(schema)}, tools=[])
    with pytest.raises(RequestError, match=named):
        judge("hermes", holding(schema), strict=True)


def test_white_space_and_other_properties_are_as_the_request_says():
    def taken(**options):
        replies = ['{"v":true}', '{"v": true}', '{"v":\ttrue}', '{"v":true,"w":1}']
        shape = {"json": holding(BOOL), **options}
        return [accepts("generic", reply, shape, tools=[]) for reply in replies]

    assert taken() == [True, True, True, True]
    assert taken(disable_any_whitespace=True) == [True, False, False, True]
    assert taken(whitespace_pattern=" ?") == [True, True, False, True]
    assert taken(disable_additional_properties=True) == [True, True, True, False]


def assert_restated_alike(pattern, alphabet, longest):
    parts = [re.sub(r"\\x\{(\w+)}", lambda c: f"\\U{c[1]:0>8}", p) for p in restated(pattern)]
    assert not any("(?=" in part or "(?!" in part for part in parts)
    parts = [re.compile(part.replace("[a&&b]", "(?!)")) for part in parts]
    for length in range(longest + 1):
        for text in map("".join, itertools.product(alphabet, repeat=length)):
            assert all(part.search(text) for part in parts) == bool(re.search(pattern, text))


@pytest.mark.parametrize(
    ("pattern", "alphabet"), [(ZOD_EMAIL, "a.@-"), (ZOD_DURATION, "P1TMW"), (DECIMAL, "01.-x")]
)
def test_patterns_of_libraries_are_restated_exactly(pattern, alphabet):
    assert_restated_alike(pattern, alphabet, 6)


def _compounds(parts):
    forms = ["{}{}", "{}|{}", "(?={}){}", "(?!{}){}", "({})*{}", "({})+?{}", "(?:{}){{1,2}}{}"]
    return st.builds(str.format, st.sampled_from(forms), parts, parts)


@given(
    st.recursive(st.sampled_from(["a", "b", ".", "[^a]", "^", "$", ""]), _compounds, max_leaves=6)
)
def test_any_pattern_that_looks_ahead_is_restated_exactly(pattern):
    assert_restated_alike(pattern, "abc", 4)


KEYWORDS = [
    *("type", "properties", "required", "items", "prefixItems", "additionalProperties"),
    *("patternProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "$ref"),
    *("$id", "enum", "const", "pattern", "format", "minLength", "maxItems"),
    *("minimum", "minProperties", "v"),
]
nonsense = st.recursive(
    st.sampled_from([None, True, False, -1, 2, 0.5, "v", "#", "(", "object", "string", "http://["]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(KEYWORDS), nonsense, max_size=3))
def test_no_schema_fails_a_tool_that_is_not_strict_or_breaks_the_compiler(schema):
    names = ["hermes", "xml", "gemma"]
    for name, parameters in itertools.product(names, [schema, holding(schema)]):
        assert compiled(name, tools=tool(parameters), tool_choice="required").mask().any()
    try:
        assert compiler("generic").compile(None, Shape(json=schema), "field").mask().any()
    except RequestError as error:
        assert error.param == "field"
