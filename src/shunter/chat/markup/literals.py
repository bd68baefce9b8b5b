"""Arguments that are literals of some language, and are turned into JSON as they come.

city='Oslo', days=[1, 2], exact=True          Python
city:<|"|>Oslo<|"|>,days:[1,2],exact:true     Gemma, whose strings have no escapes
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from string import hexdigits
from typing import Any

from shunter.chat.markup.cases import JSON_TYPES, Case, allowed_types, cases, listed_values
from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import Grammar, literal
from shunter.chat.markup.scanner import Scanner, Sink, Steps
from shunter.chat.markup.tagged import Escape
from shunter.chat.markup.values import (
    bounds,
    json_rule,
    members,
    one_of,
    parameter_types,
    quoted,
    string_limits,
    string_rules,
    typed,
)
from shunter.chat.tools import Schema
from shunter.validation import MAX_JSON_DEPTH

_QUOTE = '<|"|>'
_END_OF_KEY = re.compile(r"[:=,(){}\[\]<]")
_END_OF_WORD = re.compile(r"[,)}\]<]")
_PLAIN_KEY = r"[A-Za-z0-9_$@.-]+"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\\'\""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_SCALARS = {"number", "boolean", "null"}

Rule = Callable[[Schema], str]


@dataclass(frozen=True, slots=True)
class _Literals:
    """Both languages are read alike, since models mix them with each other and with JSON."""

    start: str = ""

    def read(self, scanner: Scanner, out: Transcript, schema: Schema) -> Steps[None]:
        types = partial(parameter_types, cases(schema, schema), root=schema)
        yield from _read_members(scanner, out.write, 0, types)


@dataclass(frozen=True, slots=True)
class Python(_Literals):
    markers: tuple[str, ...] = ()

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        """Values are JSON, which these models write too, or Python where that is simple."""

        def value(member: Schema) -> str:
            rules = [json_rule(grammar, member, schema, set(JSON_TYPES.values()))]
            for case in cases(member, schema):
                types, listed = allowed_types(case), listed_values(case)
                constants = [True, False, None] if listed is None else listed
                rules += [literal(repr(c)) for c in constants if JSON_TYPES[type(c)] in types]
                if listed is None and "string" in types:
                    rules.append(_python_string_rule(grammar, case))
            return one_of(rules)

        return one_of(
            _members_rule(grammar, members(case, schema), "=", ", ", value)
            for case in cases(schema, schema)
        )

    def spell(self, arguments: Mapping[str, Any], escape: Escape) -> str:
        return escape(", ".join(f"{_key(key)}={value!r}" for key, value in arguments.items()))


@dataclass(frozen=True, slots=True)
class Gemma(_Literals):
    """Its template sorts keys, so that is the order in which the model writes them."""

    markers: tuple[str, ...] = (_QUOTE,)

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        return one_of(self._members(grammar, schema, case) for case in cases(schema, schema))

    def spell(self, arguments: Mapping[str, Any], escape: Escape) -> str:
        keys = sorted(arguments, key=str.lower)
        return ",".join(f"{escape(_key(k))}:{self._spelt(arguments[k], escape)}" for k in keys)

    def _spelt(self, value: Any, escape: Escape = str) -> str:
        match value:
            case str():
                return _QUOTE + escape(value) + _QUOTE
            case dict():
                return f"{{{self.spell(value, escape)}}}"
            case list():
                return f"[{','.join(self._spelt(item, escape) for item in value)}]"
        return json.dumps(value)

    def _members(self, grammar: Grammar, root: Schema, case: Case) -> str:
        found = members(case, root)
        keys = sorted(found, key=lambda key: (key is None, str(key).lower()))
        value = partial(self._value, grammar, root)
        return _members_rule(grammar, {key: found[key] for key in keys}, ":", ",", value)

    def _value(self, grammar: Grammar, root: Schema, schema: Schema) -> str:
        def body() -> str:
            values = cases(schema, root)
            rules = [f"{grammar.marker(_QUOTE)} {r}" for r in string_rules(grammar, values, _QUOTE)]
            scalars = set()
            for case in values:
                types = allowed_types(case)
                scalars |= types & _SCALARS
                if (listed := listed_values(case)) is not None:
                    nested = (value for value in listed if isinstance(value, list | dict))
                    rules += [grammar.marker(self._spelt(value)) for value in nested]
                    continue
                if "object" in types:
                    rules.append(f'"{{" {self._members(grammar, root, case)} "}}"')
                if "array" in types:
                    rules.append(f'"[" {self._items(grammar, root, case)} "]"')
            if scalars:
                rules.append(json_rule(grammar, schema, root, scalars))
            return one_of(rules)

        # The root itself can hold the definitions that a reference means.
        text = json.dumps(schema)
        return grammar.recursive((text, id(root) if '"$ref"' in text else 0), body)

    def _items(self, grammar: Grammar, root: Schema, case: Case) -> str:
        def at(index: int) -> Schema:
            lists = ((one.get("prefixItems", ()), one.get("items", True)) for one in case)
            return {
                "allOf": [first[index] if index < len(first) else rest for first, rest in lists]
            }

        least, most = bounds(case, "Items")
        # From this place on, every item is alike and follows a comma.
        alike = max(1, *(len(one.get("prefixItems", ())) for one in case))
        if (
            barred := next((i for i in range(alike + 1) if not cases(at(i), root)), None)
        ) is not None:
            most = barred if most is None else min(most, barred)
        if most is not None and most < least:
            raise ValueError("no array has that many items")
        rule = '""'
        if most is None or most > alike:
            times = f"{max(0, least - alike)},{'' if most is None else most - alike}"
            rule = f'("," {self._value(grammar, root, at(alike))}){{{times}}}'
        for index in reversed(range(alike if most is None else min(alike, most))):
            item = ('"," ' if index else "") + self._value(grammar, root, at(index))
            rule = grammar.rule(f"({item} {rule}){'' if index < least else '?'}")
        return rule


def _key(key: str) -> str:
    return key if re.fullmatch(_PLAIN_KEY, key) else quoted(key)


def _python_string_rule(grammar: Grammar, case: Case) -> str:
    """Limits apply to the text as it is written, so a string that has any can have no escape."""
    plain, escape = r"[^'\\\n]", r"""\\['"\\nrt]"""
    if limits := string_limits(case):
        return grammar.lexeme(f"""/'/ ({" & ".join([f"/{plain}*/", *limits])}) /'/""")
    return f"/'({plain}|{escape})*'/"


def _members_rule(
    grammar: Grammar,
    found: Mapping[str | None, tuple[Schema, bool]],
    sign: str,
    comma: str,
    value: Rule,
) -> str:
    """Built from the end: `first` opens the list at some member, and `rest` goes on from it."""
    first = rest = '""'
    for key, (schema, required) in reversed(list(found.items())):
        name = f"/{_PLAIN_KEY}{sign}/" if key is None else literal(_key(key) + sign)
        member = grammar.rule(f"{name} {value(schema)}")
        later = f"({literal(comma)} {member})"
        if key is None:
            first, rest = f"({member} {later}*)?", f"{later}*"
        else:
            first = grammar.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = grammar.rule(f"{later}{'' if required else '?'} {rest}")
    return first


def _read_members(
    scanner: Scanner, write: Sink, depth: int, types: Callable[[str], set[str]] = lambda _: set()
) -> Steps[None]:
    """What stands between an object's brackets."""
    separator = "{"
    while True:
        pieces: list[str] = []
        if quote := (yield from scanner.symbol(_QUOTE, '"', "'")):
            yield from _read_string(scanner, pieces.append, quote)
            key = "".join(pieces)
        else:
            key = quoted((yield from scanner.text_before(_END_OF_KEY)).strip())[1:-1]
        if not (yield from scanner.symbol(":", "=")):
            break
        write(f'{separator}"{key}": ')
        separator = ", "
        yield from _read_value(scanner, write, depth, types(json.loads(f'"{key}"')))
        if not (yield from scanner.symbol(",")):
            break
    if not scanner.cut:
        write("{}" if separator == "{" else "}")


def _read_value(scanner: Scanner, write: Sink, depth: int, types: set[str]) -> Steps[None]:
    brackets = ("{", "[", "(") if depth < MAX_JSON_DEPTH else ()
    match (yield from scanner.symbol(_QUOTE, '"', "'", *brackets)):
        case None:
            word = (yield from scanner.text_before(_END_OF_WORD)).strip()
            write("" if scanner.cut else typed(word, types and types | {"null"}))
        case "{":
            yield from _read_members(scanner, write, depth + 1)
            yield from scanner.symbol("}")
        case "[" | "(":
            write("[")
            separator = ""
            while not (yield from scanner.symbol("]", ")")) and (yield from scanner.peek()):
                write(separator)
                separator = ", "
                yield from _read_value(scanner, write, depth + 1, set())
                if not (yield from scanner.symbol(",")):
                    yield from scanner.symbol("]", ")")
                    break
            write("" if scanner.cut else "]")
        case quote if not types or "string" in types:
            write('"')
            yield from _read_string(scanner, write, quote)
            write("" if scanner.cut else '"')
        case quote:
            pieces: list[str] = []
            yield from _read_string(scanner, pieces.append, quote)
            write("" if scanner.cut else _retyped(f'"{"".join(pieces)}"', types))


def _retyped(string: str, types: set[str]) -> str:
    """JSON for a value that came in quotes, though its schema allows no string."""
    text = json.loads(string)
    value = typed(text, types)
    return string if value == quoted(text) else value  # It keeps a lone surrogate escaped.


def _read_string(scanner: Scanner, write: Sink, quote: str) -> Steps[None]:
    """Writes the inside of a JSON string."""

    def text(piece: str) -> None:
        write(quoted(piece)[1:-1])

    if quote == _QUOTE:
        yield from scanner.until((quote,), text)
        return
    end = quote + ((yield from scanner.accept(2 * quote)) or "")
    while found := (yield from scanner.until((end, "\\"), text)):
        if found == "\\":
            write((yield from _read_escape(scanner, is_json=end == '"')))
            continue
        # A template that escapes nothing teaches its model to write 'it's'.
        space: list[str] = []
        yield from scanner.space(space.append)
        if (yield from scanner.peek()) in ",:=)]}<":
            return
        text(end + "".join(space))


def _read_escape(scanner: Scanner, *, is_json: bool) -> Steps[str]:
    """As JSON has it. One that Python does not know stands for itself."""
    if is_json and (yield from scanner.accept("/")):
        return "/"
    letter = (yield from scanner.accept(*_ESCAPES, *_HEX_DIGITS)) or ""
    if letter in _ESCAPES:
        return quoted(_ESCAPES[letter])[1:-1]
    digits, length = "", _HEX_DIGITS.get(letter, 0)
    while len(digits) < length and (digit := (yield from scanner.accept(*hexdigits))):
        digits += digit
    if digits and len(digits) == length and int(digits, 16) < 0x110000:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    return "" if scanner.cut else f"\\\\{letter}{digits}"
