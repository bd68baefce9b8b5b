"""Calls whose arguments are elements. Only the tool's schema tells `10` from `"10"` in them.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import orjson

from shunter.chat.markup.cases import (
    JSON_TYPES,
    Case,
    case_types,
    cases,
    listed_values,
    property_schema,
)
from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import ANY, Grammar, either, literal, regex
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.tools import Schema, Tool, ToolUse

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print earlier calls' values as Python does, and models copy that."""
_NEWLINE = r'"\n"'


@dataclass(frozen=True, slots=True)
class XmlCalls:
    openers: tuple[str, ...] = ("<tool_call>",)
    inner_markers: tuple[str, ...] = ("</tool_call>",)
    bare: bool = False

    def read(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Steps[None]:
        while (yield from scanner.symbol("<function=")):
            name, closed = yield from scanner.text_until(">", "\n")
            if not (closed and name):
                return
            out.begin_call(name)
            schema = tools[name].parameters if name in tools else {}
            yield from _read_parameters(scanner, out, schema)
            yield from scanner.symbol("</function>")
        yield from scanner.symbol("</tool_call>")

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        function = either(_function_rule(grammar, tool) for tool in use.tools.values())
        end = grammar.marker("</tool_call>")
        call = grammar.rule(rf'"\n" {function} "</function>\n" {end}')
        return rf'{call} ("\n" {grammar.marker("<tool_call>")} {call})*' if use.parallel else call


def _read_parameters(scanner: Scanner, out: Transcript, schema: Schema) -> Steps[None]:
    """Writes a JSON object, and leaves it open if the reply is cut."""
    separator, objects = "{", cases(schema, schema)
    while (yield from scanner.symbol("<parameter=")):
        key, closed = yield from scanner.text_until(">")
        if not closed:
            break
        out.write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from scanner.accept("\n")
        values = cases(property_schema(objects, key), schema)
        types = {name for case in values for name in case_types(case) or ()}
        if types == {"string"}:
            out.write('"')
            yield from scanner.until(_VALUE_ENDS, lambda text: out.write(_quoted(text)[1:-1]))
            out.write("" if scanner.cut else '"')
        else:
            text, _ = yield from scanner.text_until(*_VALUE_ENDS)
            out.write("" if scanner.cut else _typed(text, types))
    if separator != "{" and not scanner.cut:
        out.write("}")


def _typed(text: str, types: set[str]) -> str:
    """JSON for a value. It is a string unless it reads as something else that it may be."""
    candidate = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = JSON_TYPES[type(orjson.loads(candidate))]
    except orjson.JSONDecodeError:
        return _quoted(text)
    return candidate if "string" not in types or found in types - {"string"} else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _function_rule(grammar: Grammar, tool: Tool) -> str:
    root, head = tool.parameters, literal(f"<function={tool.name}>\n")
    lists = (_parameters_rule(grammar, root, case) for case in cases(root, root))
    return f"{head} {_either(lists)}"


def _parameters_rule(grammar: Grammar, root: Schema, case: Case) -> str:
    """Listed parameters come in their order. Others are taken only if none is listed."""
    required = dict.fromkeys(name for schema in case for name in schema.get("required", ()))
    listed = dict.fromkeys(name for schema in case for name in schema.get("properties", ()))
    parameters = []
    for key in listed | required:
        opening = literal(f"<parameter={key}>")
        if values := _value_rules(grammar, root, property_schema([case], key)):
            optional = "" if key in required else "?"
            parameters.append(f"({opening} {_NEWLINE} {either(values)} {_NEWLINE}){optional}")
        elif key in required:
            raise ValueError(f"{key} is required, and can have no value")
    if not any("properties" in schema for schema in case):
        if any(schema.get("patternProperties") or "minProperties" in schema for schema in case):
            raise ValueError("this model's calls cannot limit parameters that are not listed")
        if values := _value_rules(grammar, root, property_schema([case], None)):
            parameters.append(rf'("<parameter=" /[^>\n]+/ ">\n" {either(values)} {_NEWLINE})*')
    return " ".join(parameters) or '""'


def _value_rules(grammar: Grammar, root: Schema, schema: Schema) -> list[str]:
    """Each is a value and its closing tag. Only strings are written otherwise than in JSON."""
    end = _VALUE_ENDS[0]
    rules, texts, others = [], [], set()
    for case in cases(schema, root):
        types, values = case_types(case), listed_values(case)
        if types is None or "string" in types:
            if values is None:
                rules.append(grammar.through(end, _string_rule(grammar, case)))
            texts += [value for value in values or () if isinstance(value, str)]
        others |= (types or set()) - {"string"}
    if texts:
        rules.append(grammar.lexeme(either(literal(text + end) for text in texts)))
    if others:
        typed = {"allOf": [schema, {"type": sorted(others)}]}
        shared = {"$defs": root.get("$defs", {})} if '"$ref"' in json.dumps(schema) else {}
        rules.append(f"{grammar.json(typed | shared)} {literal(end)}")
    return rules


def _string_rule(grammar: Grammar, case: Case) -> str:
    limits = [grammar.text(without=_VALUE_ENDS[1:])]
    for schema in case:
        if "minLength" in schema or "maxLength" in schema:
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            limits.append(regex(f"(?s:.{{{least},{most}}})"))
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else ANY
            after = "" if pattern.endswith("$") else ANY
            limits.append(f"({before} {regex(pattern)} {after})")
    return grammar.lexeme(" & ".join(limits))


def _either(rules: Iterable[str]) -> str:
    if not (distinct := dict.fromkeys(rules)):
        raise ValueError("no arguments match the schema")
    return either(distinct)
