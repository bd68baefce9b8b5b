"""The table of formats, and how a template's own is found."""

import json
import logging
from collections import deque
from dataclasses import replace
from types import MappingProxyType

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import Caller
from shunter.chat.markup import Kind, ReplyForm, ReplyParser, declarations
from shunter.chat.markup.form import Opening
from shunter.chat.markup.formats import CALLS
from shunter.chat.markup.tagged import Tagged
from shunter.chat.messages import Framing, Message
from shunter.chat.template import ChatTemplate
from shunter.chat.tools import Tool, ToolUse
from shunter.errors import RequestError
from shunter.vision import Image
from tests.agents.formats import (
    CLOCK,
    FORMATS,
    QUESTION,
    TOOLS,
    WEATHER,
    meaning,
    parse,
    prompt,
    prompter,
    rendered,
    round_,
    with_template,
)
from tests.agents.walks import accepts, admits, compiled, compiler, random_replies, tool

USE = ToolUse({f["name"]: Tool(**f) for f in (WEATHER, CLOCK)}, required=True)
BOTH = [("weather", {"city": "10", "days": 2}), ("clock", {})]
ARGUMENTS = '{"city": "10", "days": 2}'
OBJECTS = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "clock", "arguments": {}}'
SAMPLES = {
    # For the formats that `FORMATS` does not imitate.
    "Nemotron": f"<TOOLCALL>[{', '.join(OBJECTS)}]</TOOLCALL>",
    "Apriel": f"<tool_calls>[{', '.join(OBJECTS)}]</tool_calls>",
    "MiniMax M1": f"<tool_calls>\n{OBJECTS[0]}\n{OBJECTS[1]}\n</tool_calls>",
    "FireFunction": f" functools[{', '.join(OBJECTS)}]",
    "Command A": '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "weather", '
    f'"parameters": {ARGUMENTS}}},\n    {{"tool_call_id": "1", "tool_name": "clock", '
    '"parameters": {}}\n]<|END_ACTION|>',
    "Command R": 'Action: ```json\n[\n    {\n        "tool_name": "weather",\n        '
    f'"parameters": {ARGUMENTS}\n    }}, {{"tool_name": "clock", "parameters": {{}}}}\n]\n```',
    "Functionary": f"<function=weather>{ARGUMENTS}</function><function=clock>{{}}</function>",
    "Apertus": f'<|tools_prefix|>[{{"weather": {ARGUMENTS}}}, {{"clock": {{}}}}]<|tools_suffix|>',
    "Solar": "<|tool_calls|><|tool_call:begin|>a1<|tool_call:name|>weather<|tool_call:args|>"
    f"{ARGUMENTS}<|tool_call:end|><|tool_call:begin|>a2<|tool_call:name|>clock"
    "<|tool_call:args|>{}<|tool_call:end|>",
    "DeepSeek V3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "DeepSeek V3.2": FORMATS["dsml"].calls(BOTH).replace("tool_calls", "function_calls"),
    "MiniMax M2": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">10'
    '</parameter>\n<parameter name="days">2</parameter>\n</invoke>\n<invoke name="clock">\n'
    "</invoke>\n</minimax:tool_call>",
    "Seed": "<seed:tool_call>\n<function=weather>\n<parameter=city>10</parameter>\n"
    "<parameter=days>2</parameter>\n</function>\n</seed:tool_call>\n"
    "<seed:tool_call>\n<function=clock>\n</function>\n</seed:tool_call>",
    "Hunyuan": "<tool_calls>\n<tool_call>weather<tool_sep>\n<arg_key>city</arg_key>\n"
    "<arg_value>10</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>clock<tool_sep>\n</tool_call>\n</tool_calls>",
}


def form_of(name):
    return ReplyForm(Tagged(CALLS[name]), Opening.ANSWERING, USE)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_is_read_and_enforced_as_its_models_write_it(name):
    form, reply = form_of(name), SAMPLES[name]
    assert meaning(parse(form, reply)) == meaning(parse(form, [reply])) == ("", "", BOTH)
    start = compiler("generic").compile(form, None, "field")
    assert admits("generic", start, reply)
    assert not admits("generic", start, reply.replace("city", "town"))


texts = st.text("a'\"\\\n ,:)]}<&é🚂", max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | texts,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b c"]), inner)
    ),
    max_leaves=5,
)


@given(texts, st.lists(values, max_size=2))
def test_calls_that_we_write_into_a_history_read_back(city, more):
    arguments = {"city": city, "more": more}
    calls = [{"name": "weather", "arguments": arguments}, {"name": "clock", "arguments": {}}]
    for name, format_ in CALLS.items():
        read = meaning(parse(form_of(name), [format_.spell(calls, str)]))
        assert read == ("", "", [("weather", arguments), ("clock", {})]), name


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("lfm2", "city='it's', days=None", {"city": "it's", "days": None}),
        ("lfm2", r'city="\x41\u00e9\U0001f682\d", ', {"city": "Aé🚂\\d"}),
        ("lfm2", r"""city='s/\/a/', a="\/" """, {"city": r"s/\/a/", "a": "/"}),
        ("lfm2", 'city="""f("a", "")\n""", a=""', {"city": 'f("a", "")\n', "a": ""}),
        ("lfm2", r"days='\ud83d'", {"days": "\ud83d"}),
        ("lfm2", r"days='2\n'", {"days": 2}),
        ("minicpm", '<param name="a">[1] # a note</param>', {"a": "[1] # a note"}),
        ("lfm2", "city=10, days='2'", {"city": "10", "days": 2}),
        ("lfm2", "a=(1, 'b',), b={'c': true}", {"a": [1, "b"], "b": {"c": True}}),
        ("gemma", 'city: <|"|>a\\n"<|"|>, a: [ ]', {"city": 'a\\n"', "a": []}),
        ("gemma", 'a:{<|"|>b:c<|"|>:-1e3},city:"Oslo"', {"a": {"b:c": -1000}, "city": "Oslo"}),
        ("gemma", "city:New York", {"city": "New York"}),
        ("minicpm", "<param name=\"a\">{'b': [None]}</param>", {"a": {"b": [None]}}),
        ("minicpm", '<param name="city"><![CDATA[</param>]]]></param>', {"city": "</param>]"}),
        ("dsml", '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>', {"a": "1"}),
        ("dsml", '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>', {"a": 1}),
        ("dsml", '<｜DSML｜parameter name="days" string="true">1</｜DSML｜parameter>', {"days": 1}),
    ],
)
def test_arguments_as_models_really_write_them(name, written, arguments):
    ending = {"lfm2": ")", "gemma": "}", "minicpm": "</function>", "dsml": "</｜DSML｜invoke>"}[
        name
    ]
    reply = FORMATS[name].calls([("weather", {})]).replace(ending, written + ending)
    assert meaning(parse(prompt(name).form, reply)) == ("", "", [("weather", arguments)])


def test_literals_that_nest_without_end_do_not_overflow_the_stack():
    fragments = parse(prompt("gemma").form, ["<|tool_call>call:clock{a:" + "[" * 5000])
    assert meaning(fragments)[2][0][0] == "clock"


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("GLM", "Write <tool_call> tags around it."),
        ("GLM", "Put it between <tool_call> and </tool_call>, as in <tool_call>...</tool_call>."),
        ("GLM", "So <tool_call>weather <b>is</b> how it starts."),
        ("XML", "Write `<function=NAME><parameter=KEY>VALUE</parameter></function>` for it."),
        ("XML", "It starts with `<tool_call><function=weather>`, and then <function=clock> too."),
        ("Functionary", "Write <function=weather> or <function=NAME>{...}</function>."),
        ("MiniCPM", '<function name="area">\n  <param name="r">float</param>\n</function>'),
        ("LFM2", "Run [weather(city='Oslo')] or [f(x) for x in y]."),
        ("FireFunction", 'import functools\n[{"name": "Ada"}]'),
    ],
)
def test_prose_and_code_that_resemble_markup_are_no_call(name, reply):
    form = replace(form_of(name), use=ToolUse(USE.tools))
    assert meaning(parse(form, reply)) == meaning(parse(form, [reply])) == ("", reply, [])


def test_a_thought_that_ends_with_a_draft_is_over_at_its_closing_tag():
    parser = ReplyParser(prompt("xml").form)
    parser.push(f"{FORMATS['xml'].calls(BOTH)}</think>\n")
    assert not parser.is_reasoning


@pytest.mark.parametrize("name", ["xml", "glm", "gemma", "lfm2", "mistral-named"])
def test_an_announced_call_of_a_tool_that_was_not_offered_reaches_the_client(name):
    calls = [("invented", {"a": "b"})]
    assert meaning(parse(prompt(name).form, FORMATS[name].reply(calls=calls)))[2] == calls


def test_a_grammar_lets_an_answer_name_pythons_functools():
    form = replace(form_of("FireFunction"), use=ToolUse(enforced=True))
    assert admits("generic", compiler("generic").compile(form, None, "field"), "import functools")


@pytest.mark.parametrize(("name", "start"), [("kimi-k2", "<think>"), ("xml", "")])
@pytest.mark.parametrize("rest", ["", "\nNo, wait."])
@pytest.mark.parametrize("unwritten", [0, 60])
def test_a_call_that_a_thought_drafts_is_not_made(name, start, rest, unwritten):
    draft = FORMATS[name].calls(BOTH[:1])
    thought = f"Perhaps {draft[: len(draft) - unwritten]}{rest}".strip()
    reply = f"{start}{thought}</think>So{FORMATS[name].calls(BOTH[1:])}"
    for pieces in (reply, [reply]):
        assert meaning(parse(prompt(name).form, pieces)) == (thought, "So", BOTH[1:])


def test_a_thought_goes_on_streaming_after_a_draft_and_can_end_with_other_calls():
    thought = f"Perhaps {FORMATS['xml'].calls(BOTH[:1])} or not"
    parser = ReplyParser(prompt("xml").form)
    assert meaning(parser.push(thought)) == (thought, "", [])
    reply = thought + FORMATS["xml"].calls(BOTH[1:])
    assert meaning(parse(prompt("xml").form, reply)) == (thought, "", BOTH[1:])
    assert parse(prompt("xml").form, reply, cut=True) == [(Kind.REASONING, reply)]


@pytest.mark.parametrize(("name", "start"), [("kimi-k2", "<think>"), ("xml", "")])
@pytest.mark.parametrize("ending", ["", "</think>"])
def test_a_call_can_come_before_the_thought_is_closed(name, start, ending):
    reply = f"{start}Hm{FORMATS[name].calls(BOTH)}{ending}"
    assert meaning(parse(prompt(name).form, reply)) == ("Hm", "", BOTH)


@pytest.mark.parametrize(
    ("name", "opener"), [("kimi-k2", "<|tool_calls_section_begin|>"), ("xml", "<tool_call>")]
)
def test_a_call_can_lack_its_opener_unless_a_grammar_has_to_check_it(name, opener):
    reply = FORMATS[name].reply("Hm", "So", BOTH[:1]).replace(opener, "")
    assert meaning(parse(prompt(name).form, reply)) == ("Hm", "So", BOTH[:1])
    assert not accepts(name, reply, parallel_tool_calls=False)


TREE = {
    "properties": {
        "pair": {
            "type": "array",
            "prefixItems": [{"const": 1}, {"enum": ["a", [2]]}],
            "items": False,
        },
        "tree": {"$ref": "#/$defs/Tree"},
        "Flags": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["tree"],
    "$defs": {
        "Tree": {
            "type": "object",
            "properties": {
                "name": {"type": ["string", "null"], "maxLength": 2},
                "kids": {
                    "type": "array",
                    "items": {"$ref": "#/$defs/Tree"},
                    "minItems": 2,
                    "maxItems": 3,
                },
            },
        }
    },
}


@pytest.mark.parametrize(
    "arguments",
    [
        {"tree": {}},
        {"tree": {"kids": [{}, {"name": None}, {"kids": [{}, {}], "name": "é"}]}},
        {"tree": {"name": "abc"}},
        {"tree": {"kids": [{}]}},
        {"tree": {"kids": [{}] * 4}},
        {"tree": {}, "pair": [1, [2]], "Flags": {"a": True, "b": False}},
        {"tree": {}, "pair": [1, "a", 1]},
        {"tree": {}, "pair": [2]},
        {"tree": {}, "Flags": {"a": 1}},
        {"pair": []},
    ],
)
def test_gemmas_nested_values_follow_the_schema(arguments):
    reply = FORMATS["gemma"].reply("hm", calls=[("book", arguments)])
    admitted = accepts("gemma", reply, tools=tool(TREE, strict=True), tool_choice="required")
    assert admitted == jsonschema.Draft202012Validator(TREE).is_valid(arguments)


def test_any_path_through_gemmas_nested_values_is_valid():
    fields = {"tools": tool(TREE, strict=True), "tool_choice": "required"}
    for _, _, ((_, arguments),) in random_replies("gemma", 20, **fields):
        jsonschema.validate(arguments, TREE)


@pytest.mark.parametrize("name", ["xml", "gemma"])
def test_a_limit_that_a_notation_cannot_keep_is_refused_for_a_strict_tool(name):
    schema = {"properties": {"a": {}, "b": {}}, "maxProperties": 1}
    with pytest.raises(RequestError, match="maxProperties"):
        compiled(name, tools=tool(schema, strict=True))


@pytest.mark.parametrize("name", ["lfm2", "deepseek"])
def test_a_history_has_the_calls_as_the_model_wrote_them(name):
    calls = FORMATS[name].calls([("weather", {"city": "city-a."})])
    assert calls in rendered(name, [*QUESTION, *round_("a")])


def test_kimis_ids_name_the_tool_in_calls_and_results():
    text = rendered("kimi-k2", [*QUESTION, *round_("a"), *round_("b")])
    assert "<|tool_call_begin|>functions.weather:1<|" in text
    assert "functions.weather:1 gave result-b." in text


def test_a_template_that_lists_no_tools_is_given_an_example_in_its_own_tokens():
    (opener,) = prompter("deepseek").tokenizer.encode("<｜tool▁calls▁begin｜>")
    system = {"role": "system", "content": "<｜tool▁calls▁begin｜>"}
    assert prompt("deepseek", [system, *QUESTION]).tokens.count(opener) == 1
    assert FORMATS["deepseek"].calls([("TOOL_NAME", {"PARAMETER": "VALUE"})]) in rendered(
        "deepseek"
    )


def test_no_text_of_a_caller_takes_the_place_of_the_example():
    (opener,) = prompter("deepseek").tokenizer.encode("<｜tool▁calls▁begin｜>")
    system = {"role": "system", "content": "\ufdd4\ufdef\ufdd5"}
    assert system["content"] + "\n\nYou can call" in rendered("deepseek", [system, *QUESTION])
    assert prompt("deepseek", [system, *QUESTION]).tokens.count(opener) == 1


@pytest.mark.parametrize("key", ["|end|", "a<|end|", "|end|>a"])
def test_the_brackets_around_a_key_do_not_make_a_special_token_of_it(key):
    made = with_template("{% for key in v %}<{{ key }}>{% endfor %}", "<|end|>")
    body = {"messages": [{"role": "user", "content": ""}], "chat_template_kwargs": {"v": {key: 1}}}
    (result,) = made.read(body, Caller(), chat=True)
    assert made.tokenizer.decode(result.tokens) == f"<{key}>"
    spelt = CALLS["XML"].spell([{"name": "f", "arguments": {key: 1}}], made.tokenizer.escape)
    assert f"<parameter={key}>" in made.tokenizer.decode(made.tokenizer.encode(spelt))


def test_a_reply_ends_where_the_results_would_begin():
    assert "<|observation|>" in prompter("glm").conventions.terminators


def chat(made, messages=QUESTION, **fields):
    (result,) = made.read({"messages": messages, **fields}, Caller(), chat=True)
    return made.tokenizer.decode(result.tokens, skip_special_tokens=False), result.form


@pytest.mark.parametrize(
    "call",
    [
        "",
        "(do {{ f.name }} with {{ f.arguments }})",
        "<call><function={{ f.name }}>{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></call>",
        "<tool_call>{{ f.name }}<with>{{ f.arguments | tojson }}</tool_call>",
        "{{ '<tool_call>' if loop.first else '&' }}{{ f | tojson }}",
    ],
)
def test_an_unknown_format_gives_way_to_the_generic_prompt_and_says_so_once(call, caplog):
    made = with_template(
        FORMATS["lfm2"].template.replace("%}{% endfor %}(end)", f"%}}{call}{{% endfor %}}(end)")
    )
    with caplog.at_level(logging.WARNING):
        chat(made)
        assert not caplog.records
        text, form = chat(made, [*QUESTION, *round_("a")], tools=TOOLS)
        chat(made, tools=TOOLS)
    assert ["generic prompt" in record.message for record in caplog.records] == [True]
    assert text.count("Tells the weather") == text.count("You can call these tools") == 1
    assert FORMATS["hermes"].calls([("weather", {"city": "city-a."})]) in text
    assert meaning(parse(form, FORMATS["hermes"].calls(BOTH)))[2] == BOTH


@pytest.mark.parametrize(
    ("start", "end"),
    [("<muse:1>", "</muse:1>"), ("<|think|>", "<|end|><|begin|>assistant")],
)
def test_a_thought_is_known_by_the_tags_that_the_template_puts_around_it(start, end):
    made = with_template(
        "{% for m in messages %}{% if m.reasoning %}"
        + start
        + "{{ m.reasoning }}"
        + end
        + "{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}<|begin|>assistant"
    )
    assert meaning(parse(chat(made)[1], f"{start}Hm{end}So")) == ("Hm", "So", [])


def test_a_turn_that_the_template_forgets_to_open_is_opened():
    template = (
        "{% for m in messages %}<a>{{ m.content }}<b>{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<a>model{% endif %}"
    )
    history = [*QUESTION, {"role": "assistant", "content": "Wait"}]
    assert chat(with_template(template, "<a>", "<b>"), history)[0].endswith("Wait<b><a>model")


@pytest.mark.parametrize(
    ("shown", "schema", "expected"),
    [
        ("", None, "book "),
        ("", {"type": "object"}, "book "),
        ("{{ key + ':' + p.description }}", {"properties": {"x": {}}}, "book x:"),
        ("{{ key + ':' + p.type }}", {"properties": {"x": {"type": ["null", "array"]}}}, "x:array"),
        (
            "{{ key + ':' + p.type }}",
            {"properties": {"x": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [True]}}},
            '{"A": {"enum": [true]}}}x:boolean',
        ),
        ("{{ key == 'x' and p.no.such }}", {"properties": {"x": {}}}, '{"properties": {"x": {}}}'),
        (
            "{% if key != 'type' %}{{ p.description }}{% endif %}",
            {"properties": {"type": {"const": 1}}},
            '{"type": {"const": 1}}',
        ),
        (
            "{% if key != 'type' %}{{ p.description }}{% endif %}",
            {"properties": {"x": {"items": {"properties": {"type": {"const": 1}}}}}},
            '{"x": {"items": {"properties": {"type": {"const": 1}}}}}',
        ),
    ],
)
def test_a_schema_that_trips_the_template_is_restated(shown, schema, expected):
    listing = (
        "{% set f = tool.function %}{{ f.name }} {{ f.description }}"
        "{% for key, p in f.parameters.properties.items() %}" + shown + "{% endfor %}"
    )
    made = with_template(FORMATS["hermes"].template.replace("{{ tool | tojson }}", listing))
    function = {"name": "book"} | ({"parameters": schema} if schema else {})
    text, form = chat(made, tools=[{"function": function}])
    assert expected in text
    assert "You can call" not in text
    assert not schema or form.use.tools["book"].parameters == schema


def test_restating_takes_few_steps_for_a_parameter_with_endless_alternatives(monkeypatch):
    found, cases = [], declarations.cases
    monkeypatch.setattr(declarations, "cases", lambda *a: found.extend(cases(*a)) or [])
    loop = {"$ref": "#/properties/x"}
    schema = {"properties": {"x": {"anyOf": [{"type": "string"}, loop, loop]}}}
    listing = "{% for p in tool.function.parameters.properties.values() %}{{ p.type + '' }}"
    listing += "{% endfor %}{{ tool | tojson }}"
    made = with_template(FORMATS["hermes"].template.replace("{{ tool | tojson }}", listing))
    chat(made, tools=[{"function": {"name": "book", "parameters": schema}}])
    assert 0 < len(found) < 32


def test_a_template_gets_the_variables_that_it_insists_on():
    made = with_template("{{ functions + datetime[:0] }}" + FORMATS["hermes"].template)
    assert chat(made)[0].startswith("[]")
    assert chat(made, tools=TOOLS)[0].startswith(json.dumps(TOOLS))


def test_a_template_can_change_its_lists_without_changing_the_request():
    made = with_template(
        "{{ seen.append(1) or seen }}{{ messages | map(attribute='content') | tojson }}"
    )
    for _ in range(2):
        assert chat(made, chat_template_kwargs={"seen": []})[0] == '[1]["What now?"]'


@pytest.mark.parametrize(
    "held", [lambda x: (x,), lambda x: deque([x]), lambda x: MappingProxyType({0: x})]
)
def test_any_collection_from_python_is_copied_and_escaped(held):
    template = ChatTemplate(
        "{{ v[0].append('b') or v[0] | join if v }}", {}, lambda text: text.replace("a", "A")
    )
    framing = Framing(variables={"v": held(given := ["a"])})
    assert [template.probe([], framing) for _ in range(2)] == ["Ab"] * 2
    assert given == ["a"]


def test_a_template_cannot_leave_anything_in_an_image_part_for_later_requests():
    source = (
        "{% for part in messages[0].content if part is mapping %}{{ part.text }}{{ part.left }}"
        "{{ '<image>' if part.type == 'image' }}{{ part.update(left='!') or '' }}{% endfor %}"
    )
    template = ChatTemplate(source, {}, str, "<image>")
    message = Message("user", "").with_parts([Image.__new__(Image), "a"])
    assert [template.probe([message], Framing()) for _ in range(2)] == ["<image>a"] * 2


def test_a_template_that_reads_only_parts_is_not_told_of_tools():
    source = "{{ tools is none }}{{ messages[0].content[0].text + '' }}"
    assert ChatTemplate(source, {}, str).probe([Message("user", "a")], Framing()) == "Truea"
