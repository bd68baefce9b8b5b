"""Finds the markup of a template's model, from evidence.

The template is given a conversation with calls in it, and the format is the one whose parser reads
them back. Failing that, the model is taught a format that can be read.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shunter.chat.markup import formats, harmony, history, turns
from shunter.chat.markup.form import Markup, Opening, ReplyForm, ReplyParser
from shunter.chat.markup.fragments import Kind, merged
from shunter.chat.markup.harmony import Harmony
from shunter.chat.markup.tagged import CallFormat, Tagged, Tags, Thought
from shunter.chat.messages import Framing, Message
from shunter.chat.template import QUESTION, ChatTemplate
from shunter.chat.tools import Tool, ToolUse, arguments_object

GENERIC = "generic"

_ANSWER = Tags("<response>", "</response>")
"""Around the answer that follows a thought, in Granite 3.3."""
_AROUND_THOUGHT = re.compile(rf"(<[^<>\s]+>)\s*{turns.THOUGHT}\s*(<[^<>\s]+>)")

_PROPERTIES = {
    "n": {"type": "integer", "description": "n"},
    "s": {"type": "string", "description": "s"},
}
_TOOL = Tool(
    name="probe_tool",
    description="probe-description",
    parameters={"type": "object", "properties": _PROPERTIES, "required": ["n"]},
)
_RESULT = "probe-result"

Call = tuple[str, dict[str, Any]]
_ONE: list[Call] = [(_TOOL.name, {"n": 0, "s": "a"})]
_TWO: list[Call] = [*_ONE, ("probe_other", {"n": 1})]
_AWKWARD: list[Call] = [(_TOOL.name, {"n": 0, "s": "', \\n\""})]


@dataclass(frozen=True, slots=True)
class Recognised:
    name: str
    markup: Markup
    calls: CallFormat
    """How calls are spelt, where the template does not do it."""
    thought: Thought | None
    lists_tools: bool
    """The template describes the tools. Otherwise a prompt of our own does."""
    shows_calls: bool = False
    shows_results: bool = False
    restatements: Sequence[history.Restatement] = ()
    """What a history with calls needs, for the template to show them rightly."""


def recognise(template: ChatTemplate, added_tokens: Collection[str]) -> Recognised:
    prompt = _probe(template, [QUESTION])
    lists_tools, thought = _TOOL.name in prompt, _thought(template, added_tokens)
    answer = _ANSWER if "".join(_ANSWER) in template.source else None
    tagged = partial(Tagged, thought=thought, answer=answer)

    candidates: dict[str, Markup] = {name: Tagged(calls) for name, calls in formats.CALLS.items()}
    if lists_tools and harmony.CHANNEL in template.source:
        candidates = {"Harmony": Harmony(), **candidates}
    for arguments_as_text in (False, True):
        rounds = _Rounds(template, arguments_as_text)
        # A template that shows only the first of two calls says nothing of the second.
        parallel = rounds.shows(_TWO)
        for name, markup in candidates.items():
            if not rounds.read_back(markup, _TWO if parallel else _ONE):
                continue
            restatements = rounds.restatements + [history.one_call_a_turn] * (not parallel)
            if isinstance(markup, Tagged):
                calls, faithful = markup.calls, rounds.read_back(markup, _AWKWARD)
                markup = tagged(calls)
            else:
                calls, faithful, thought = formats.HERMES, True, None
                restatements.append(history.reasoning_as_thinking)
            shown = faithful, _RESULT in rounds.text(_ONE)
            return Recognised(name, markup, calls, thought, lists_tools, *shown, restatements)

    round_ = _Rounds(template).text(_ONE)
    if lists_tools and _TOOL.name not in round_:
        for hint, name in formats.HINTS.items():
            if hint in prompt or hint in added_tokens:
                calls = formats.CALLS[name]
                return Recognised(
                    name, tagged(calls), calls, thought, True, False, _RESULT in round_
                )
    return Recognised(GENERIC, tagged(formats.HERMES), formats.HERMES, thought, lists_tools=False)


class _Rounds:
    """What a template writes after a question, when that is answered with calls."""

    def __init__(self, template: ChatTemplate, arguments_as_text: bool = False) -> None:
        self._template = template
        self._prompt = _probe(template, [QUESTION])
        self.restatements: list[history.Restatement] = []
        if arguments_as_text:
            self.restatements.append(history.arguments_as_text)
        text = self._render(_ONE)
        if formats.MISTRAL_LIST.openers[0] in text:
            self.restatements.append(history.with_short_ids)
        elif formats.KIMI_K2.opener in text:
            self.restatements.append(history.with_named_ids)
        self._texts = [(calls, self._render(calls)) for calls in (_ONE, _TWO, _AWKWARD)]

    def text(self, calls: list[Call]) -> str:
        return next(text for known, text in self._texts if known is calls)

    def _render(self, calls: list[Call]) -> str:
        made = [
            {"id": f"probe000{n}", "type": "function", "function": {"name": f, "arguments": a}}
            for n, (f, a) in enumerate(calls)
        ]
        results = [Message("tool", _RESULT, {"tool_call_id": call["id"]}) for call in made]
        messages = [QUESTION, Message("assistant", "", {"tool_calls": made}), *results]
        for restate in self.restatements:
            messages = restate(messages)
        whole = _probe(self._template, messages)
        return whole.removeprefix(self._prompt).rpartition(QUESTION.content)[2]

    def shows(self, calls: list[Call]) -> bool:
        return all(name in self._turn(calls) for name, _ in calls)

    def read_back(self, markup: Markup, calls: list[Call]) -> bool:
        # Only an exact match counts: a forgiving parser would take a format that is merely alike.
        use = ToolUse({name: _TOOL for name, _ in calls}, enforced=True)
        parser = ReplyParser(ReplyForm(markup, Opening.MAY_THINK, use))
        fragments = merged(parser.push(self._turn(calls)) + parser.finish(cut=False))
        names = [text for kind, text in fragments if kind is Kind.CALL]
        arguments = [arguments_object(text) for kind, text in fragments if kind is Kind.ARGUMENTS]
        return list(zip(names, arguments, strict=True))[: len(calls)] == calls

    def _turn(self, calls: list[Call]) -> str:
        return self.text(calls).partition(_RESULT)[0]


def _probe(template: ChatTemplate, messages: Sequence[Message]) -> str:
    return template.probe(messages, Framing(variables={"tools": [_TOOL.for_template()]}))


def _thought(template: ChatTemplate, added_tokens: Collection[str]) -> Thought | None:
    """The best evidence is what the template writes, then its source, then the vocabulary."""
    written = turns.with_thought(template)
    for known in formats.THOUGHTS:
        if known.end in written.partition(turns.THOUGHT)[2].partition(turns.ANSWER)[0]:
            return known
    if found := _AROUND_THOUGHT.search(written):
        return Thought(found[1], found[2])
    evidence = (template.source, added_tokens)
    return next((t for where in evidence for t in formats.THOUGHTS if t.end in where), None)
