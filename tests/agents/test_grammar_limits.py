"""No request can make a grammar cost more than its allowance."""

import contextvars
import json

import pytest

from shunter.chat.markup import allowance
from shunter.errors import RequestError
from shunter.generation import matchers
from shunter.generation.shapes import Shape
from shunter.generation.trials import Trials
from tests.agents.formats import FORMATS
from tests.agents.walks import accepts, compiled, compiler

STRING = {"type": "string"}


def listing(count, value=STRING, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{i}": value for i in range(count)}}


def doubling(length):
    def link(i):
        return listing(2, {"type": "object", "$ref": f"#/$defs/d{i + 1}"})

    return {
        "$ref": "#/$defs/d0",
        "$defs": {f"d{i}": link(i) for i in range(length)} | {f"d{length}": {}},
    }


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_too_many_optional_properties_are_refused_before_any_compiling(monkeypatch):
    trials = counted(monkeypatch, Trials, "fault")
    with pytest.raises(RequestError, match="at most 2,048 optional properties"):
        compiled("generic", {"json": listing(10_000)}, tools=[])
    assert not trials


@pytest.mark.parametrize(
    "shape",
    [
        {"json": doubling(40)},
        {"grammar": f"start: %json {json.dumps(doubling(40))}"},
        {"json": {"type": "string", "allOf": [{"pattern": f"v{i}"} for i in range(3000)]}},
        {"regex": "a?" * 30_000},
    ],
    ids=["references that double", "the same in Lark", "many patterns", "a long pattern"],
)
def test_a_costly_grammar_is_refused_and_never_reaches_this_process(monkeypatch, shape):
    builds = counted(monkeypatch, matchers, "build")
    with monkeypatch.context() as briefly, pytest.raises(RequestError, match="Make them fewer"):
        briefly.setattr(allowance, "MAX_GRAMMAR_SECONDS", 0.3)
        compiled("generic", shape, tools=[])
    assert not builds
    assert accepts("generic", "a", {"regex": "a"}, tools=[])


@pytest.mark.parametrize("name", ["hermes", "xml", "harmony"])
def test_the_tools_of_many_servers_take_one_trial(monkeypatch, name):
    awkward = {"type": "array", "uniqueItems": True}
    tools = [
        {"function": {"name": f"t{i}", "parameters": listing(4, awkward, f"t{i}p")}}
        for i in range(300)
    ]
    trials = counted(monkeypatch, Trials, "fault")
    reply = FORMATS[name].reply("hm", calls=[("t299", {"t299p3": [1]})])
    assert accepts(name, reply, tools=tools, tool_choice="required")
    assert len(trials) == 1


def test_a_keyword_at_fault_is_found_by_halves(monkeypatch):
    schema = listing(256)
    schema["properties"]["p100"] = {"type": "string", "pattern": r"(a)\1"}
    trials = counted(monkeypatch, Trials, "fault")
    compiled(
        "hermes", tools=[{"function": {"name": "t", "parameters": schema}}], tool_choice="required"
    )
    assert len(trials) < 24


def test_the_prompts_of_one_request_share_a_compilation_and_an_allowance(monkeypatch):
    builds, shared = counted(monkeypatch, matchers, "build"), allowance.Allowance()
    context = contextvars.copy_context()
    context.run(allowance.request_allowance.set, shared)

    def compile_(pattern):
        context.run(compiler("generic").compile, None, Shape(regex=pattern), "field")

    for pattern in "aaab":
        compile_(pattern)
    assert len(builds) == 2
    shared.charge(allowance.MAX_GRAMMAR_SECONDS + 1)
    with pytest.raises(RequestError, match="over 3 seconds"):
        compile_("c")


def test_a_trial_ends_when_its_request_is_abandoned():
    class Leaving(allowance.Allowance):
        def check(self):
            left, self.abandoned = super().check(), True
            return left

    with (leaving := Leaving()).spending(), pytest.raises(RequestError, match="Nobody is waiting"):
        Trials(0, {}).fault(f"start: /{'a?' * 30_000}/", leaving)
