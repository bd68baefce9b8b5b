"""Finds out how a chat template treats tools and reasoning, and makes up for what it lacks.

Formats are named for where they first appeared, but none is chosen by a model's name. The template
is given a conversation with a call in it, and the format is the one whose parser reads it back.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from shunter.chat.markup import harmony, history
from shunter.chat.markup.form import Markup, Opening, ReplyForm, ReplyParser
from shunter.chat.markup.harmony import Harmony
from shunter.chat.markup.json_calls import JsonCalls, NamedCalls
from shunter.chat.markup.parts import Kind, Part, merged
from shunter.chat.markup.tagged import CallFormat, Tagged, Tags
from shunter.chat.markup.xml_calls import XmlCalls
from shunter.chat.messages import Framing, Message
from shunter.chat.template import ChatTemplate
from shunter.chat.tools import Tool, ToolUse
from shunter.errors import RequestError

HERMES = JsonCalls(("<tool_call>",), closer="</tool_call>")
GRANITE = JsonCalls(("<|tool_call|>", "<tool_call>"), closer="</tool_call>", listed=True)
"""The small models often spell the opener as Hermes does."""
LLAMA = JsonCalls(("<|python_tag|>",), bare=True, key="parameters")
MISTRAL_LIST = JsonCalls(("[TOOL_CALLS]",), listed=True)

_FORMATS: Sequence[CallFormat] = (HERMES, XmlCalls(), GRANITE, MISTRAL_LIST, LLAMA)
_THOUGHTS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"))

_TOOL = Tool(
    name="probe_tool",
    description="probe-description",
    parameters={"type": "object", "properties": {"n": {"type": "integer", "description": "n"}}},
)
_QUESTION = Message("user", "probe-question")
_CALLS = [
    {"id": f"probe000{n}", "type": "function", "function": {"name": name, "arguments": {"n": n}}}
    for n, name in enumerate([_TOOL.name, "probe_other"])
]
_RESULTS = [Message("tool", f"probe-result-{c['id']}", {"tool_call_id": c["id"]}) for c in _CALLS]
_ROUND = [_QUESTION, Message("assistant", "", {"tool_calls": _CALLS[:1]}), _RESULTS[0]]
_DOUBLE_ROUND = [_QUESTION, Message("assistant", "", {"tool_calls": _CALLS}), *_RESULTS]


class Conventions:
    """Stands between a request and its template. Safe to share between threads."""

    def __init__(
        self, template: ChatTemplate, added_tokens: Collection[str], escape: Callable[[str], str]
    ) -> None:
        self._template = template
        self._escape = escape
        source = template.source
        thought = next((t for t in _THOUGHTS if t.end in source or t.end in added_tokens), None)
        prompt, round_ = self._probe([_QUESTION]), self._probe(_ROUND)
        turn = round_.removeprefix(prompt).rpartition(_QUESTION.content)[2]

        self.markup: Markup
        self._teaches = False
        """The template does not list tools, so a prompt of our own describes them."""
        self._spelt: JsonCalls | None = None
        """How earlier calls are written into their messages, if the template does not show them."""
        lists_tools = _TOOL.name in prompt
        if harmony.CHANNEL in source and harmony.MESSAGE in source:
            self.markup = Harmony()
        elif lists_tools and _TOOL.name in turn:
            self.markup = Tagged(_format_of(turn) or HERMES, thought)
        elif lists_tools:
            self._spelt = GRANITE if GRANITE.openers[0] in prompt else HERMES
            self.markup = Tagged(self._spelt, thought)
        else:
            self.markup, self._spelt, self._teaches = Tagged(HERMES, thought), HERMES, True

        self._reasons = thought is not None or isinstance(self.markup, Harmony)
        self._must_skip_thought = "enable_thinking" not in source and (
            isinstance(self.markup, Harmony) or (thought is not None and thought.end in source)
        )
        self.can_skip_thought = self._must_skip_thought or "enable_thinking" in source
        self._shows_results = not self._teaches and _RESULTS[0].content in round_
        self._needs_parameters = not self._probe([_QUESTION], Tool(name=_TOOL.name))
        self._short_ids = MISTRAL_LIST.openers[0] in round_
        self._one_call_a_turn = "probe_other" not in self._probe(_DOUBLE_ROUND)
        self._answers_every_result = not self._probe([*_ROUND, _QUESTION])

    def render(self, messages: Sequence[Message], framing: Framing) -> str:
        tools = framing.variables.get("tools")
        if any(m.role == "tool" or "tool_calls" in m.extras for m in messages):
            messages = self._restated(messages)
        if tools and self._teaches:
            messages = history.with_tool_prompt(messages, tools)
            framing = _with_tools(framing, None)
        elif tools and self._needs_parameters:
            framing = _with_tools(framing, history.with_parameters(tools))
        text = self._template.render(messages, framing)
        silenced = framing.variables.get("enable_thinking") is False
        if silenced and self._must_skip_thought and framing.add_generation_prompt:
            text += self.markup.empty_thought(text)
        return text

    def reply_form(self, prompt: str, continued: bool, use: ToolUse) -> ReplyForm | None:
        """None if the reply is plain text, which needs no parser."""
        if not (self._reasons or use.tools or use.enforced):
            return None
        return ReplyForm(self.markup, self.markup.opening(prompt, continued=continued), use)

    def _restated(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._shows_results:
            messages = history.results_as_user_text(messages)
        if self._spelt:
            return history.calls_as_text(messages, self._spelt, self._escape)
        if self._short_ids:
            messages = history.with_short_ids(messages)
        if self._one_call_a_turn:
            messages = history.one_call_a_turn(messages)
        if self._answers_every_result:
            messages = history.results_answered(messages)
        if isinstance(self.markup, Harmony):
            messages = history.reasoning_as_thinking(messages)
        return messages

    def _probe(self, messages: Sequence[Message], tool: Tool = _TOOL) -> str:
        """Nothing if the template refuses."""
        framing = _with_tools(Framing(), [tool.for_template()])
        try:
            return self._template.render(messages, framing)
        except RequestError:
            return ""


def _with_tools(framing: Framing, tools: object) -> Framing:
    return replace(framing, variables={**framing.variables, "tools": tools})


def _format_of(turn: str) -> CallFormat | None:
    expected = [Part(Kind.CALL, _TOOL.name), Part(Kind.ARGUMENTS, '{"n": 0}')]
    for calls in (*_FORMATS, NamedCalls(with_ids="[CALL_ID]" in turn)):
        form = ReplyForm(Tagged(calls), Opening.ANSWERING, ToolUse({_TOOL.name: _TOOL}))
        parts = merged(ReplyParser(form).push(turn))
        if [part for part in parts if part.kind is not Kind.TEXT] == expected:
            return calls
    return None
