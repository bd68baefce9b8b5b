import json

import jsonschema
import pytest

from shunter.chat.markup.grammar import MAX_GRAMMAR_BYTES
from shunter.errors import RequestError
from tests.agents.formats import FORMATS, meaning, parse, prompt
from tests.agents.walks import accepts, compiled, random_replies, tool

every_format = pytest.mark.parametrize("name", FORMATS)

OSLO, CLOCK = ("weather", {"city": "Oslo", "days": 2}), ("clock", {})
NAMED = {"type": "function", "function": {"name": "weather"}}
BOOKING = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "note": {"type": "string", "maxLength": 4},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "class": {"$ref": "#/$defs/Class"},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/Class"}, "maxItems": 2},
        "pet": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["code", "seats"],
    "additionalProperties": False,
    "$defs": {"Class": {"enum": ["first", "2"]}},
}


@every_format
def test_tool_choice_admits_what_it_should_and_nothing_else(name):
    reply, several = FORMATS[name].reply, FORMATS[name].most_calls > 1
    text, call = reply("hm", "Hello"), reply("hm", calls=[OSLO])
    invalid = reply("hm", calls=[("weather", {"days": 2})])
    other, unknown = reply("hm", calls=[CLOCK]), reply("hm", calls=[("rm", {})])

    def admitted(**fields):
        return [r for r in (text, call, other, invalid, unknown) if accepts(name, r, **fields)]

    assert admitted(tool_choice="required") == [call, other]
    assert admitted(tool_choice=NAMED) == [call]
    assert admitted(parallel_tool_calls=False) == [text, call, other]
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    assert admitted(tool_choice=subset) == [text, call]
    assert accepts(name, text, tool_choice="none")
    assert meaning(parse(prompt(name, tool_choice="none").form, call))[2] == []
    if name != "llama":  # Its calls are plain JSON, which is a fair answer.
        assert not accepts(name, call, tool_choice="none")
    if several:
        both = reply("hm", calls=[OSLO, CLOCK])
        assert accepts(name, both, tool_choice="required")
        assert not accepts(name, both, parallel_tool_calls=False)
        assert accepts(name, reply("hm", "Let me see.\n", [OSLO]), parallel_tool_calls=False)


@every_format
def test_any_path_through_the_masks_is_a_valid_call(name):
    fields = {"tools": tool(BOOKING, strict=True), "tool_choice": "required"}
    for _, text, ((called, arguments),) in random_replies(name, 10, **fields):
        assert (text.strip(), called) == ("", "book")
        jsonschema.validate(arguments, BOOKING)


@every_format
def test_a_schema_shapes_the_answer_and_not_the_thought(name):
    reply, shape = FORMATS[name].reply, {"json": BOOKING}
    answer = reply("Let me {think", json.dumps({"code": "AB1", "seats": 2}, indent=4))
    assert accepts(name, answer, shape, tools=[])
    assert not accepts(name, reply("hm", "Two seats"), shape, tools=[])
    assert accepts(name, answer, shape)
    assert accepts(name, reply("hm", calls=[OSLO]), shape)


def test_white_space_is_bounded():
    assert not accepts("generic", "{" + " " * 40 + "}", {"json_object": True})
    assert not accepts("generic", "{" + "\n" * 40 + "}", {"json_object": True})
    loosened = {"json": {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}}
    assert not accepts("generic", "{" + " " * 40 + "}", loosened)


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        ({"regex": r"\d+/\d"}, "12/3", "12/34"),
        ({"choice": ["yes", "yes, é🚂", 'a"\\\n\x7f']}, "yes, é🚂", "yes,"),
        ({"grammar": 'root ::= "(" root? ")"'}, "(())", "(()"),
        ({"grammar": 'start: "a" /[0-9]+/'}, "a12", "a"),
        ({"json": '{"type": "integer"}'}, "12", '"12"'),
    ],
)
def test_each_kind_of_shape(shape, good, bad):
    for name, thought in (("generic", ""), ("hermes", "<think>hm</think>")):
        assert accepts(name, thought + good, shape, tools=[])
        assert not accepts(name, thought + bad, shape, tools=[])


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "string", "maxLength": 65536},
        {"type": "string", "pattern": r"^(?!\.)(a+)+\1?$"},
        {"type": "string", "format": "unheard-of"},
        {"$ref": "#/nowhere"},
    ],
)
def test_a_tool_that_is_not_strict_can_have_any_schema(name, awkward):
    tools = tool({"type": "object", "properties": {"x": awkward}})
    reply = FORMATS[name].reply("hm", calls=[("book", {"x": "a"})])
    assert accepts(name, reply, tools=tools, tool_choice="required")


def test_a_strict_tool_whose_schema_cannot_be_enforced_is_refused():
    schema = {"properties": {"x": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(RequestError, match=r"book.*uniqueItems"):
        compiled("hermes", tools=tool(schema, strict=True))


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "null"}}}


def test_a_very_long_chain_of_references_does_not_overflow_the_stack():
    assert accepts("generic", "null", {"json": chain(20_000)}, tools=[])


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniq"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"const": "a" * MAX_GRAMMAR_BYTES}}, "exceed 1 MiB"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_shape_that_cannot_be_enforced_is_refused_with_the_reason(shape, reason):
    with pytest.raises(RequestError, match=reason):
        compiled("generic", shape, tools=[])
