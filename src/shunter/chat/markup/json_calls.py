"""Calls whose arguments are JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import SPACE, Grammar, either, literal
from shunter.chat.markup.scanner import Scanner, Steps, discard
from shunter.chat.tools import Tool, ToolUse

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', *_ARGUMENT_KEYS)


@dataclass(frozen=True, slots=True)
class JsonCalls:
    """`{"name": ..., "arguments": {...}}`: one after each opener, or a list after the only one."""

    openers: tuple[str, ...]
    closer: str | None = None
    listed: bool = False
    bare: bool = False
    key: str = "arguments"

    @property
    def inner_markers(self) -> tuple[str, ...]:
        return (self.closer,) if self.closer else ()

    def read(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Steps[None]:
        """Takes a list and a single call alike, since small models mix them up."""
        listed = yield from scanner.symbol("[")
        while (yield from self._read_call(scanner, out, tools)):
            if not (yield from scanner.symbol(",", ";")):
                break
        if listed:
            yield from scanner.symbol("]")
        if self.closer:
            yield from scanner.symbol(self.closer)

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        call = grammar.rule(either(self._call_rule(grammar, tool) for tool in use.tools.values()))
        if self.listed:
            others = f'(", " {call})*' if use.parallel else ""
            return f'{SPACE} "[" {call} {others} "]"'
        if not self.closer:
            return call
        closed = f'"\\n" {call} "\\n" {grammar.marker(self.closer)}'
        others = f'("\\n" {grammar.marker(self.openers[0])} {closed})*' if use.parallel else ""
        return f"{closed} {others}"

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> list[tuple[str, str, str]]:
        """Calls as the model writes them: JSON, each time with the markup before and after it."""
        objects = [{"name": call["name"], self.key: call["arguments"]} for call in calls]
        if self.listed:
            return [(self.openers[0], json.dumps(objects, ensure_ascii=False), "")]
        before, after = f"{self.openers[0]}\n", f"\n{self.closer}"
        return [(before, json.dumps(call, ensure_ascii=False), after) for call in objects]

    def _call_rule(self, grammar: Grammar, tool: Tool) -> str:
        head = literal(f'{{"name": "{tool.name}", "{self.key}": ')
        return f'{head} {grammar.arguments(tool)} "}}"'

    def _read_call(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]
    ) -> Steps[bool]:
        """Arguments are streamed if the name comes first, and kept until it does if not."""
        name, arguments = None, None
        separator = yield from scanner.symbol("{")
        while separator:
            key = yield from scanner.json_text()
            # Without an opener this may be an answer in JSON, which should not be held up.
            if self.bare and not name and key not in _CALL_KEYS:
                return False
            if not (yield from scanner.symbol(":")):
                break
            if key == '"name"' and not name:
                name = _unquoted((yield from scanner.json_text()))
                if not name or (self.bare and name not in tools):
                    return False
                out.begin_call(name)
                out.write(arguments or "")
            elif key in _ARGUMENT_KEYS and arguments is None:
                yield from scanner.space(discard)
                if name and (yield from scanner.peek()) == "{":
                    arguments = ""
                    yield from scanner.json(out.write)
                else:
                    arguments = _as_object((yield from scanner.json_text()))
                    out.write(arguments if name else "")
            else:
                yield from scanner.json(discard)
            separator = yield from scanner.symbol(",")
        yield from scanner.symbol("}")
        return bool(name)


@dataclass(frozen=True, slots=True)
class NamedCalls:
    """`[TOOL_CALLS]name[ARGS]{...}`. Some versions have `[CALL_ID]id` after the name."""

    with_ids: bool
    openers: tuple[str, ...] = ("[TOOL_CALLS]",)
    inner_markers: tuple[str, ...] = ("[CALL_ID]", "[ARGS]")
    bare: bool = False

    def read(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Steps[None]:
        name, marker = yield from scanner.text_until(*self.inner_markers)
        if marker == "[CALL_ID]":
            marker = yield from scanner.until(("[ARGS]",), discard)
        if marker and name.strip():
            out.begin_call(name.strip())
            yield from scanner.json(out.write)

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        id_ = f"{grammar.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/" if self.with_ids else ""
        middle = f"{id_} {grammar.marker('[ARGS]')}"
        calls = (f"{literal(n)} {middle} {grammar.arguments(t)}" for n, t in use.tools.items())
        call = grammar.rule(either(calls))
        return f"{call} ({grammar.marker(self.openers[0])} {call})*" if use.parallel else call


def _unquoted(text: str) -> str:
    """The value of a JSON string. Nothing for anything else."""
    try:
        return str(orjson.loads(text)) if text.startswith('"') else ""
    except orjson.JSONDecodeError:
        return ""


def _as_object(arguments: str) -> str:
    """Some models put the object in a string, as the API does, and some write null for none."""
    return arguments if arguments.startswith("{") else _unquoted(arguments)
