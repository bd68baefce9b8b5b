"""Arguments that are elements. Only the tool's schema tells `10` from `"10"` in most of them.

before_key KEY after_key VALUE after_value
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shunter.chat.markup import phrases
from shunter.chat.markup.cases import JSON_TYPES, Case, case_types, cases
from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import Grammar, literal
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.markup.tagged import Escape
from shunter.chat.markup.values import (
    json_rule,
    members,
    one_of,
    parameter_types,
    quoted,
    string_rules,
    typed,
)
from shunter.chat.tools import Schema

_CDATA, _END_OF_CDATA = "<![CDATA[", "]]>"


@dataclass(frozen=True, slots=True)
class Elements:
    before_key: str
    after_key: str
    """Both are phrases. This one can have a blank for the value's type."""
    after_value: str
    separator: str = "\n"
    """A phrase after each element."""
    padding: str = ""
    """On both sides of a value."""
    type_name: Callable[[str], str] = str
    """The format's word for one of JSON's types."""
    cdata: bool = False
    """A string can stand in a CDATA section."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.before_key, self.after_key, self.after_value, *(_CDATA,) * self.cdata)

    @property
    def start(self) -> str:
        return phrases.words(self.before_key)[0]

    def read(self, scanner: Scanner, out: Transcript, schema: Schema) -> Steps[None]:
        end_of_key, *rest = phrases.words(self.after_key)
        separator, objects = "{", cases(schema, schema)
        while (yield from phrases.read(scanner, self.before_key)) is not None:
            key, closed = yield from scanner.text_until(end_of_key)
            if not closed or (said := (yield from phrases.read(scanner, " ".join(rest)))) is None:
                break
            out.write(f"{separator}{quoted(key)}: ")
            separator = ", "
            # What the model says of the type decides what the schema leaves open.
            types = parameter_types(objects, key, schema)
            named = {name for name in JSON_TYPES.values() if self.type_name(name) == said}
            yield from self._read_value(scanner, out, types & named or types or named)
        if separator != "{" and not scanner.cut:
            out.write("}")

    def _read_value(self, scanner: Scanner, out: Transcript, types: set[str]) -> Steps[None]:
        ends: tuple[str, ...] = (self.padding + self.after_value, self.after_value)
        yield from scanner.accept(self.padding)
        if self.cdata and (yield from scanner.accept(_CDATA)):
            ends = (_END_OF_CDATA + self.after_value,)
        if types == {"string"}:
            out.write('"')
            yield from scanner.until(ends, lambda text: out.write(quoted(text)[1:-1]))
            out.write("" if scanner.cut else '"')
        else:
            text, _ = yield from scanner.text_until(*ends)
            out.write("" if scanner.cut else typed(text, types))

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        return one_of(self._object_rule(grammar, schema, case) for case in cases(schema, schema))

    def _object_rule(self, grammar: Grammar, root: Schema, case: Case) -> str:
        """Parameters come in their order."""
        before, after = (phrases.rule(grammar, text) for text in (self.before_key, self.separator))
        elements = []
        for key, (schema, required) in members(case, root).items():
            name, times = ('/[^<>"\\n]+/', "*") if key is None else (literal(key), "?")
            value = self._value_rule(grammar, root, schema)
            elements.append(f"({before} {name} {value} {after}){'' if required else times}")
        return " ".join(elements) or '""'

    def _value_rule(self, grammar: Grammar, root: Schema, schema: Schema) -> str:
        """From the end of its key. Only strings are written otherwise than in JSON."""

        def start(type_name: str) -> str:
            after_key = phrases.rule(grammar, self.after_key.replace("{type}", type_name))
            return f"{after_key} {literal(self.padding)}" if self.padding else after_key

        values, end = cases(schema, root), self.padding + self.after_value
        strings = string_rules(grammar, values, end, [_CDATA] * self.cdata)
        if self.cdata:
            inner = string_rules(grammar, values, _END_OF_CDATA + end)
            strings += [f"{grammar.marker(_CDATA)} {rule}" for rule in inner]
        rules = [f"{start(self.type_name('string'))} {one_of(strings)}"] if strings else []
        others = defaultdict(list)
        for name in sorted({t for case in values for t in case_types(case) or ()} - {"string"}):
            others[start(self.type_name(name))].append(name)
        for opening, types in others.items():
            value = json_rule(grammar, schema, root, types)
            rules.append(f"{opening} {value} {grammar.marker(end)}")
        return one_of(rules)

    def spell(self, arguments: Mapping[str, Any], escape: Escape) -> str:
        def element(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            after_key = self.after_key.replace("{type}", self.type_name(JSON_TYPES[type(value)]))
            key = escape(f"{key}>")[:-1]  # The bracket that follows must not complete a token.
            start, end = self.before_key + key + after_key, self.after_value
            return start + self.padding + escape(text) + self.padding + end + self.separator

        return "".join(map(element, arguments, arguments.values()))
