"""Finds out how a chat template treats tools and reasoning, and makes up for what it lacks.

Formats are named for where they first appeared, but none is chosen by a model's name. The template
is given a conversation with a call in it, and the format is the one whose parser reads it back.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from shunter.chat.markup import harmony, history, turns
from shunter.chat.markup.form import Markup, Opening, ReplyForm, ReplyParser
from shunter.chat.markup.fragments import Fragment, Kind, merged
from shunter.chat.markup.harmony import Harmony
from shunter.chat.markup.json_calls import JsonCalls, NamedCalls
from shunter.chat.markup.repairs import Repair, render_whole
from shunter.chat.markup.tagged import CallFormat, Tagged, Tags
from shunter.chat.markup.xml_calls import XmlCalls
from shunter.chat.messages import Framing, Message
from shunter.chat.template import QUESTION, ChatTemplate
from shunter.chat.tools import Tool, ToolUse
from shunter.errors import RequestError

HERMES = JsonCalls(("<tool_call>",), closer="</tool_call>")
GRANITE = JsonCalls(("<|tool_call|>", "<tool_call>"), closer="</tool_call>", listed=True)
"""The small models often spell the opener as Hermes does."""
LLAMA = JsonCalls(("<|python_tag|>",), bare=True, key="parameters")
MISTRAL_LIST = JsonCalls(("[TOOL_CALLS]",), listed=True)

_FORMATS: Sequence[CallFormat] = (HERMES, XmlCalls(), GRANITE, MISTRAL_LIST, LLAMA)
_THOUGHTS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"))
_ANSWER = Tags("<response>", "</response>")
"""Around the answer that follows a thought, in Granite 3.3."""
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}


_TOOL = Tool(
    name="probe_tool",
    description="probe-description",
    parameters={"type": "object", "properties": {"n": {"type": "integer", "description": "n"}}},
)
_CALLS = [
    {"id": f"probe000{n}", "type": "function", "function": {"name": name, "arguments": {"n": n}}}
    for n, name in enumerate([_TOOL.name, "probe_other"])
]
_RESULTS = [Message("tool", f"probe-result-{c['id']}", {"tool_call_id": c["id"]}) for c in _CALLS]
_ROUND = [QUESTION, Message("assistant", "", {"tool_calls": _CALLS[:1]}), _RESULTS[0]]
_DOUBLE_ROUND = [QUESTION, Message("assistant", "", {"tool_calls": _CALLS}), *_RESULTS]


class Conventions:
    """Stands between a request and its template. Safe to share between threads."""

    def __init__(
        self, template: ChatTemplate, added_tokens: Collection[str], escape: Callable[[str], str]
    ) -> None:
        self._template = template
        self._escape = escape
        source = template.source
        thought = next((t for t in _THOUGHTS if t.end in source or t.end in added_tokens), None)
        tagged = partial(
            Tagged, thought=thought, answer=_ANSWER if "".join(_ANSWER) in source else None
        )
        prompt, round_ = self._probe([QUESTION]), self._probe(_ROUND)
        turn = round_.removeprefix(prompt).rpartition(QUESTION.content)[2]

        self.markup: Markup
        self._teaches = False
        """The template does not list tools, so a prompt of our own describes them."""
        self._spelt: JsonCalls | None = None
        """How earlier calls are written into their messages, if the template does not show them."""
        lists_tools = _TOOL.name in prompt
        if harmony.CHANNEL in source and harmony.MESSAGE in source:
            self.markup = Harmony()
        elif lists_tools and _TOOL.name in turn:
            self.markup = tagged(_format_of(turn) or HERMES)
        elif lists_tools:
            self._spelt = GRANITE if GRANITE.openers[0] in prompt else HERMES
            self.markup = tagged(self._spelt)
        else:
            self.markup, self._spelt, self._teaches = tagged(HERMES), HERMES, True

        self._reasons = thought is not None or isinstance(self.markup, Harmony)
        self._switch = turns.thinking_switch(template)
        self._must_skip_thought = not self._switch and (
            isinstance(self.markup, Harmony) or (thought is not None and thought.end in source)
        )
        self.can_skip_thought = self._must_skip_thought or self._switch is not None
        self._thought_to_open = None
        """Granite 3.3 is told to think by a default system message, which the caller's replaces."""
        if self._switch and not self._switch.works(template, Message("system", "probe")):
            self._thought_to_open = thought
        self.terminators = {*self.markup.terminators, *turns.end_of_turn(template, added_tokens)}
        """Tokens that end a reply, whether or not the checkpoint says so."""
        self._shows_results = not self._teaches and _RESULTS[0].content in round_
        self._needs_parameters = not self._probe([QUESTION], Tool(name=_TOOL.name))
        self._short_ids = MISTRAL_LIST.openers[0] in round_
        self._one_call_a_turn = "probe_other" not in self._probe(_DOUBLE_ROUND)

    def render(self, messages: Sequence[Message], framing: Framing) -> str:
        variables = framing.variables
        if variables.get("documents") and "documents" not in self._template.source:
            raise RequestError("The chat template does not show documents", param="documents")
        thinking, tools = variables.get("enable_thinking"), variables.get("tools")
        if self._switch and isinstance(thinking, bool):
            setting = self._switch.on if thinking else self._switch.off
            framing = replace(framing, variables={self._switch.name: setting, **variables})
            thinking = framing.variables[self._switch.name] != self._switch.off
        instructions = [_VERBOSITY[framing.verbosity]] if framing.verbosity in _VERBOSITY else []
        if tools and self._teaches:
            instructions.append(history.tool_prompt(tools))
            framing = _with_tools(framing, None)
        elif tools and self._needs_parameters:
            framing = _with_tools(framing, history.with_parameters(tools))

        def render(messages: Sequence[Message], repair: Repair) -> str:
            if instructions:
                messages = history.with_system_text(messages, "\n\n".join(instructions))
            return self._template.render(self._restated(messages, repair), framing)

        text = render_whole(messages, render)
        if not framing.add_generation_prompt:
            return text
        if thinking is False and self._must_skip_thought:
            return text + self.markup.empty_thought(text)
        tags = self._thought_to_open
        return text + tags.start if thinking and tags and "".join(tags) not in text else text

    def reply_form(self, prompt: str, continued: bool, use: ToolUse) -> ReplyForm | None:
        """None if the reply is plain text, which needs no parser."""
        if not (self._reasons or use.tools or use.enforced):
            return None
        return ReplyForm(self.markup, self.markup.opening(prompt, continued=continued), use)

    def _restated(self, messages: Sequence[Message], repair: Repair) -> Sequence[Message]:
        messages = self._template.place_system_text(messages)
        if any(m.role == "tool" or "tool_calls" in m.extras for m in messages):
            messages = self._with_calls_restated(messages, repair)
        if Repair.ALTERNATING in repair:
            messages = history.alternating(messages)
        if Repair.SYSTEM_IN_QUESTION in repair:
            messages = history.system_in_last_question(messages)
        return messages

    def _with_calls_restated(
        self, messages: Sequence[Message], repair: Repair
    ) -> Sequence[Message]:
        as_text = Repair.CALLS_AS_TEXT in repair
        if as_text or not self._shows_results:
            messages = history.results_as_user_text(messages)
        if as_text or self._spelt:
            return history.calls_as_text(messages, self._spelt or HERMES, self._escape)
        if Repair.TEXT_BEFORE_CALLS in repair:
            messages = history.text_before_calls(messages)
        if self._short_ids:
            messages = history.with_short_ids(messages)
        if self._one_call_a_turn:
            messages = history.one_call_a_turn(messages)
        if isinstance(self.markup, Harmony):
            messages = history.reasoning_as_thinking(messages)
        return messages

    def _probe(self, messages: Sequence[Message], tool: Tool = _TOOL) -> str:
        return self._template.probe(messages, _with_tools(Framing(), [tool.for_template()]))


def _with_tools(framing: Framing, tools: object) -> Framing:
    return replace(framing, variables={**framing.variables, "tools": tools})


def _format_of(turn: str) -> CallFormat | None:
    expected = [Fragment(Kind.CALL, _TOOL.name), Fragment(Kind.ARGUMENTS, '{"n": 0}')]
    for calls in (*_FORMATS, NamedCalls(with_ids="[CALL_ID]" in turn)):
        form = ReplyForm(Tagged(calls), Opening.ANSWERING, ToolUse({_TOOL.name: _TOOL}))
        fragments = merged(ReplyParser(form).push(turn))
        if [fragment for fragment in fragments if fragment.kind is not Kind.TEXT] == expected:
            return calls
    return None
