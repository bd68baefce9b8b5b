import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat.markup import Fragment, Kind, ReplyParser, merged
from tests.agents.formats import FORMATS, meaning, parse, prompt

every_format = pytest.mark.parametrize("name", FORMATS)

AWKWARD = ['"', "\\", "{", "}", "]", "<", "\n", " ", "é🚂", "10", "null", "</tool_call>", "[ARGS]"]
words = st.lists(st.sampled_from(["a", "b c", "1 < 2", "é🚂", "x\n\ny", "[1]"]), max_size=4).map(
    " ".join
)
cities = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
calls = st.one_of(
    st.tuples(
        st.just("weather"),
        st.fixed_dictionaries({"city": cities}, optional={"days": st.integers()}),
    ),
    st.tuples(st.just("clock"), st.just({})),
)


def divided(data, text):
    rng = random.Random(data.draw(st.integers()))
    cuts = rng.sample(range(len(text)), rng.randint(0, len(text) // 2))
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


@every_format
@given(st.data(), words, words, st.lists(calls, max_size=3))
def test_a_reply_means_the_same_however_it_is_divided(name, data, thought, text, calls):
    format_, form = FORMATS[name], prompt(name).form
    calls = calls[: format_.most_calls]
    thought = thought if format_.thought else ""
    text = text if format_.text_before_calls or not calls else ""
    reply = format_.reply(thought, text, calls)

    whole = parse(form, [reply])
    assert meaning(whole) == (thought, text, calls)
    assert parse(form, divided(data, reply)) == whole
    assert parse(form, reply) == whole


@every_format
@given(st.data(), st.booleans(), st.booleans())
def test_garbage_parses_alike_however_it_is_divided(name, data, cut, shaped):
    format_, form = FORMATS[name], prompt(name).form
    sample = format_.reply("hm", "so", [("weather", {"city": "Oslo", "days": 2})])
    ends = st.integers(0, len(sample))
    scraps = st.one_of(
        st.builds(lambda start, end: sample[start:end], st.just(0) | ends, ends),
        st.sampled_from([*form.markup.markers, *AWKWARD, '"name":', '"arguments":', ",", "["]),
        st.text(max_size=4),
    )
    garbage = "".join(data.draw(st.lists(scraps, max_size=12)))

    whole = parse(form, [garbage], cut=cut, shaped=shaped)
    assert parse(form, divided(data, garbage), cut=cut, shaped=shaped) == whole
    assert parse(form, garbage, cut=cut, shaped=shaped) == whole
    for before, fragment in pairwise([Fragment(Kind.TEXT, ""), *whole]):
        assert fragment.kind is not Kind.ARGUMENTS or before.kind is Kind.CALL


@every_format
def test_a_cut_reply_shows_no_markup(name):
    format_, form = FORMATS[name], prompt(name).form
    text = "so" if format_.text_before_calls else ""
    reply = format_.reply("hm", text, [("weather", {"city": "Oslo", "days": 2})])
    expected = {
        Kind.REASONING: "hm",
        Kind.TEXT: text,
        Kind.CALL: "weather",
        Kind.ARGUMENTS: '{"city": "Oslo", "days": 2}',
    }
    for length in range(len(reply)):
        for kind, shown in parse(form, reply[:length], cut=True):
            assert expected[kind].startswith(shown.lstrip()), reply[:length]


@every_format
def test_long_thoughts_and_arguments_are_passed_on_as_they_come(name):
    """Nothing piles up, so there is nothing to read again."""
    reply = FORMATS[name].reply("Y" * 500, "", [("weather", {"city": "Z" * 500})])
    parser = ReplyParser(prompt(name).form)
    for character in reply:
        fragments = parser.push(character)
        if character in "YZ":
            assert fragments[-1].text == character


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("hermes", "<think>a</think>b", ("a", "b", [])),
        ("hermes", " plain <think> text\n", ("", " plain <think> text\n", [])),
        ("hermes", "<think>never closed", ("never closed", "", [])),
        ("hermes", "Write <tool_call> tags. <tool", ("", "Write <tool_call> tags. <tool", [])),
        ("hermes", '<tool_call>{"name":"clock"}', ("", "", [("clock", {})])),
        ("hermes", '<tool_call>{"name":"clock","arguments":null}', ("", "", [("clock", {})])),
        ("hermes", '<tool_call>{"arguments":{"a":1},"name":"f"}', ("", "", [("f", {"a": 1})])),
        ("hermes", r'<tool_call>{"name":"f","arguments":"{\"a\":1}"}', ("", "", [("f", {"a": 1})])),
        ("hermes", '<tool_call>{"name":"f"}</tool_call>\nDone.', ("", "Done.", [("f", {})])),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', ("", "", [("f", {})])),
        ("llama", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        ("llama", '<|python_tag|>{"type": "function", "name": "clock"}', ("", "", [("clock", {})])),
        ("llama", '<|python_tag|>{"name": "f"}', ("", "", [("f", {})])),
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "id": "abcdefghi"}]', ("", "", [("f", {})])),
        (
            "harmony",
            " to=functions.f<|channel|>commentary json<|message|>{}",
            ("", "", [("f", {})]),
        ),
        ("harmony", "<|channel|>commentary<|message|>One moment.<|end|>", ("", "One moment.", [])),
        ("harmony", "No headers", ("", "No headers", [])),
    ],
)
def test_what_models_really_write(name, reply, expected):
    assert meaning(parse(prompt(name).form, reply)) == expected


def test_an_answer_in_json_is_not_held_back_as_a_possible_call():
    fragments = merged(ReplyParser(prompt("llama").form).push('{"answer": "it goes on'))
    assert fragments == [Fragment(Kind.TEXT, '{"answer": "it goes on')]


def test_markup_inside_a_shaped_answer_is_text():
    answer = json.dumps({"example": "<tool_call>{'name': 'clock'}</tool_call>"})
    assert meaning(parse(prompt("hermes").form, answer, shaped=True)) == ("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "10", 10),
        ({"type": "string"}, "10", "10"),
        ({"type": "string"}, '  "a"\n', '  "a"\n'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "ten", "ten"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": ["string", "null"]}, "10", "10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "10", "10"),
        ({"$ref": "#/properties/x"}, "10", 10),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}
    form = prompt("xml", tools=[{"function": {"name": "f", "parameters": parameters}}]).form
    reply = FORMATS["xml"].reply(calls=[("f", {"x": text})])
    assert meaning(parse(form, reply))[2] == [("f", {"x": value})]
