"""Each server's way to ask for a shaped answer either works or is refused by name."""

import re

import pytest

from tests.support.server import GREEDY

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
NO = {"const": "NO"}
PAIR = {"const": {"a": [1, 2]}}
OPEN = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


def ask(server, route, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} if route == CHAT else {"prompt": "Hi"}
    return server.post(route, body | GREEDY | {"max_tokens": 150} | fields)


def text(server, route, fields):
    choice = ask(server, route, fields).json["choices"][0]
    return choice["message"]["content"] if route == CHAT else choice["text"]


@pytest.mark.parametrize("route", [CHAT, RAW])
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"grammar": 'root ::= "NO"'}, "NO"),
        ({"grammar": r'root ::= "\u00e9ab\u0022" [\u0041] "\\u0041"'}, r'éab"A\\u0041'),
        ({"json_schema": NO}, '"NO"'),
        ({"json_schema": NO, "grammar": ""}, '"NO"'),
        ({"json_schema": {"name": "n", "schema": NO}}, '"NO"'),
        ({"json_schema": NO, "response_format": {"type": "json_object"}}, '"NO"'),
        ({"json_schema": {}}, r"\{.*"),
        ({"response_format": {"type": "json_object", "schema": NO}}, '"NO"'),
        ({"response_format": {"type": "json_object", "schema": {}}}, r"\{.*"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": NO}}}, '"NO"'),
        ({"response_format": {"type": "json_schema", "name": "n", "schema": NO}}, '"NO"'),
        ({"response_format": {"type": "json_schema", "json_schema": NO}}, '"NO"'),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}, r"\{.*"),
        ({"structured_outputs": {"json": PAIR, "disable_any_whitespace": True}}, r'\{"a":\[1,2]}'),
        ({"structured_outputs": {"json": NO, "structural_tag": None, "x": None}}, '"NO"'),
        (
            {"structured_outputs": {"json": OPEN, "disable_additional_properties": True}},
            r'\{\s*"a"\s*:\s*1\s*}',
        ),
    ],
)
def test_a_shape_in_any_servers_spelling_is_enforced(tiny, route, fields, answer):
    assert re.fullmatch(answer, text(tiny, route, fields), re.DOTALL)


def test_empty_values_ask_for_nothing(tiny):
    empty = {"grammar": "", "json_schema": None, "response_format": {}}
    assert text(tiny, CHAT, empty) == text(tiny, CHAT, {})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": "root ::= ("}, "grammar"),
        ({"grammar": 'root ::= "a"', "json_schema": NO}, "grammar and json_schema"),
        ({"json_schema": {"uniqueItems": True}}, "json_schema.*uniqueItems"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "structural_tag"),
        ({"response_format": {"type": "json_object", "value": NO}}, "response_format.value"),
        ({"response_format": {"schema": NO}}, "a schema needs the type"),
        ({"response_format": {"type": "text", "json_schema": {"schema": NO}}}, "needs the type"),
        ({"structured_outputs": {"json": NO, "structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": {"json": NO, "unheard_of": 1}}, "unheard_of"),
        ({"guided_json": {"properties": dict.fromkeys(map(str, range(10_000)), NO)}}, "2,048"),
    ],
)
def test_a_shape_that_cannot_be_had_is_refused_by_name(tiny, fields, named):
    answer = ask(tiny, CHAT, fields)
    assert answer.status == 400
    assert re.search(named, answer.json["error"]["message"])
