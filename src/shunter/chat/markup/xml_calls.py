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
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from shunter.chat.markup.grammar import ANY, Grammar, either, literal, regex
from shunter.chat.markup.parts import Transcript
from shunter.chat.markup.scanner import Scanner, Steps
from shunter.chat.tools import Schema, Tool, ToolUse

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print earlier calls' values as Python does, and models copy that."""
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_ALTERNATIVES = 256
"""Ends the search through a schema that refers to itself."""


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
    separator = "{"
    while (yield from scanner.symbol("<parameter=")):
        key, closed = yield from scanner.text_until(">")
        if not closed:
            break
        out.write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from scanner.accept("\n")
        types = _types(_properties(schema).get(key), schema)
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
        found = _JSON_TYPES[type(orjson.loads(candidate))]
    except orjson.JSONDecodeError:
        return _quoted(text)
    return candidate if "string" not in types or found in types - {"string"} else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _function_rule(grammar: Grammar, tool: Tool) -> str:
    schema, head = tool.parameters, literal(f"<function={tool.name}>\n")
    if "properties" not in schema:
        value = grammar.through(_VALUE_ENDS[0])
        return rf'{head} ("<parameter=" /[^>\n]+/ ">\n" {value} "\n")*'
    required = schema.get("required")
    parameters = []
    for key, value_schema in _properties(schema).items():
        value = either(_value_rule(grammar, tool, s) for s in _alternatives(value_schema, schema))
        optional = "" if isinstance(required, list) and key in required else "?"
        parameters.append(rf'({literal(f"<parameter={key}>")} "\n" {value} "\n"){optional}')
    return " ".join([head, *parameters])


def _value_rule(grammar: Grammar, tool: Tool, schema: Schema) -> str:
    """A value and its closing tag."""
    end = _VALUE_ENDS[0]
    if (values := _listed_values(schema)) is not None:
        texts = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
        return either(literal(text + end) for text in texts)
    if schema.get("type", "object" if "properties" in schema else "string") != "string":
        shared = {key: tool.parameters.get(key, {}) for key in ("$defs", "definitions")}
        return f"{grammar.json({**shared, **schema}, lenient=not tool.strict)} {literal(end)}"
    limits = [grammar.text(without=_VALUE_ENDS[1:])]
    if "minLength" in schema or "maxLength" in schema:
        limits.append(
            regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        )
    if pattern := str(schema.get("pattern", "")):
        before = "" if pattern.startswith("^") else ANY
        after = "" if pattern.endswith("$") else ANY
        limits.append(f"({before} {regex(pattern)} {after})")
    return grammar.through(end, grammar.lexeme(" & ".join(limits)))


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _types(schema: object, root: Schema) -> set[str]:
    types = set()
    for alternative in _alternatives(schema, root):
        types |= {_JSON_TYPES[type(value)] for value in _listed_values(alternative) or ()}
        if isinstance(name := alternative.get("type"), str):
            types.add("number" if name == "integer" else name)
    return types


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    """Follows references and opens unions, until each schema has at most one type."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        match pending.pop(0) if pending else None:
            case None:
                break
            case {"$ref": str(reference)}:
                pending.append(_resolved(reference, root))
            case {"anyOf": [*members]} | {"oneOf": [*members]} | {"allOf": [_] as members}:
                pending += members
            case {"type": [*names], **rest}:
                pending += [{**rest, "type": name} for name in names]
            case other:
                found.append(other if isinstance(other, dict) else {})
    return found or [{}]


def _resolved(reference: str, root: Schema) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step, {}) if isinstance(target, dict) else {}
    return target
