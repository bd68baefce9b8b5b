"""Calls that are JSON objects."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from shunter.chat.markup import phrases
from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import SPACE, Grammar, either, literal
from shunter.chat.markup.scanner import Scanner, Steps, discard
from shunter.chat.markup.tagged import Escape
from shunter.chat.tools import Tool, ToolUse

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', *_ARGUMENT_KEYS)
_INDENT = r"/[ \n]{1,9}/?"


@dataclass(frozen=True, slots=True)
class JsonCalls:
    """`{"name": ..., "arguments": {...}}`: one after each opener, or a list after the only one."""

    openers: tuple[str, ...]
    closer: str = ""
    listed: bool = False
    grouped: bool = False
    """They follow the only opener on a line each."""
    bare: bool = False
    name_key: str = "name"
    key: str = "arguments"
    before_name: str = ""
    after_arguments: str = ""
    """Phrases for an id among the members, which the model can leave out."""
    indented: bool = False
    stray: str = ""
    """A closer that the model was not taught, and writes anyway."""
    shortcuts: tuple[str, ...] = ()
    ends_thought: bool = False
    terminators: tuple[str, ...] = ()

    @property
    def inner_markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.closer, self.stray)))

    @property
    def _bracket(self) -> str:
        """An opener that is an ordinary word takes in the list's bracket."""
        return "" if self.openers[0].endswith("[") else "["

    def read(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], *, announced: bool
    ) -> Steps[None]:
        """Takes a list and a single call alike, since small models mix them up."""
        listed = not self._bracket or (yield from scanner.symbol("["))
        while (yield from self._read_call(scanner, out, tools, announced)):
            if not ((yield from scanner.symbol(",", ";")) or self.grouped):
                break
        if listed:
            yield from scanner.symbol("]")
        if self.inner_markers:
            yield from scanner.symbol(*self.inner_markers)

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        call = grammar.rule(either(self._call_rule(grammar, tool) for tool in use.tools.values()))
        closer = grammar.marker(self.closer)
        if self.listed:
            others = f'("," {_INDENT} {call})*' if use.parallel else ""
            ending = f"({SPACE} {closer})?" if self.closer else ""
            start = f'{SPACE} "["' if self._bracket else ""
            return f'{start} {_INDENT} {call} {others} {SPACE} "]" {ending}'
        if not self.closer:
            return call
        between = "" if self.grouped else f'{closer} "\\n"? {grammar.marker(self.openers[0])} "\\n"'
        others = f'("\\n" {between} {call})*' if use.parallel else ""
        return f'"\\n" {call} {others} "\\n" {closer}'

    def spell(self, calls: Sequence[Mapping[str, Any]], escape: Escape) -> str:
        def spelt(call: Mapping[str, Any]) -> str:
            members = {self.name_key: call["name"], self.key: call["arguments"]}
            return escape(json.dumps(members, ensure_ascii=False))

        opener, objects = self.openers[0], map(spelt, calls)
        if self.listed:
            return f"{opener}{self._bracket}{', '.join(objects)}]{self.closer}"
        if not self.closer:
            return opener + "; ".join(objects)
        groups = ["\n".join(objects)] if self.grouped else objects
        return "\n".join(f"{opener}\n{group}\n{self.closer}" for group in groups)

    def _call_rule(self, grammar: Grammar, tool: Tool) -> str:
        head = literal(f'"{self.name_key}": "{tool.name}",')
        before, after = (
            f"({phrases.rule(grammar, phrase)})?" if phrase else ""
            for phrase in (self.before_name, self.after_arguments)
        )
        edge, gap = (_INDENT, _INDENT) if self.indented else ("", '" "')
        key = literal(f'"{self.key}": ')
        members = f"{before} {head} {gap} {key} {grammar.arguments(tool)} {after}"
        return f'"{{" {edge} {members} {edge} "}}"'

    def _read_call(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], announced: bool
    ) -> Steps[bool]:
        """Arguments are streamed if the name comes first, and kept until it does if not."""
        name, arguments = None, None
        separator = yield from scanner.symbol("{")
        while separator:
            key = yield from scanner.json_text()
            # Without an opener this may be an answer in JSON, which should not be held up.
            if not (announced or name) and key not in _CALL_KEYS:
                return False
            if not (yield from scanner.symbol(":")):
                break
            if key == f'"{self.name_key}"' and not name:
                name = _unquoted((yield from scanner.json_text()))
                if not (name and (announced or name in tools)):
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


def _unquoted(text: str) -> str:
    """The value of a JSON string. Nothing for anything else."""
    try:
        return str(orjson.loads(text)) if text.startswith('"') else ""
    except orjson.JSONDecodeError:
        return ""


def _as_object(arguments: str) -> str:
    """Some models put the object in a string, as the API does, and some write null for none."""
    return arguments if arguments.startswith("{") else _unquoted(arguments)
