"""What the notations other than JSON share: typing a value by its schema, and rules for one."""

import ast
import json
from collections.abc import Iterable, Sequence

import orjson

from shunter.chat.markup.cases import (
    JSON_TYPES,
    Case,
    allowed_types,
    case_types,
    cases,
    listed_values,
    property_schema,
)
from shunter.chat.markup.grammar import ANY, Grammar, either, literal, regex
from shunter.chat.tools import Schema


def parameter_types(objects: Iterable[Case], key: str, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    values = cases(property_schema(objects, key), root)
    return {name for case in values for name in case_types(case) or ()}


def typed(text: str, types: set[str]) -> str:
    """JSON for a value. It is a string unless it reads as something else that it may be."""
    if (candidate := _as_json(text.strip())) is None:
        return quoted(text)
    found = JSON_TYPES[type(orjson.loads(candidate))]
    return candidate if "string" not in types or found in types - {"string"} else quoted(text)


def _as_json(text: str) -> str | None:
    """Templates print earlier calls' values as Python does, and models copy that."""
    if _is_json(text):
        return text
    if text not in ("True", "False", "None") and text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    try:
        text = json.dumps(ast.literal_eval(text), ensure_ascii=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return text if _is_json(text) else None


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def members(case: Case, root: Schema) -> dict[str | None, tuple[Schema, bool]]:
    """Each property that an object can have, with its schema and whether it is required.

    `None` stands for any that is not listed. Those are taken only if none is listed.
    """
    required = dict.fromkeys(name for schema in case for name in schema.get("required", ()))
    keys: list[str | None] = [name for schema in case for name in schema.get("properties", ())]
    keys += required
    if not any("properties" in schema for schema in case):
        if any(schema.get("patternProperties") for schema in case):
            raise ValueError("this model's calls cannot limit parameters that are not listed")
        keys.append(None)
    least, most = bounds(case, "Properties")
    if least > len(required) or (most is not None and (None in keys or most < len(set(keys)))):
        raise ValueError("this model's calls cannot limit the number of parameters")
    found = {}
    for key in dict.fromkeys(keys):
        if cases(schema := property_schema([case], key), root):
            found[key] = schema, key in required
        elif key in required:
            raise ValueError(f"{key} is required, and can have no value")
    return found


def bounds(case: Case, what: str) -> tuple[int, int | None]:
    """The fewest and the most `Items` or `Properties`."""
    least, most = ([one[end + what] for one in case if end + what in one] for end in ("min", "max"))
    if not all(type(bound) is int and bound >= 0 for bound in least + most):
        raise ValueError("it is not a count")
    return max(least, default=0), min(most, default=None)


def string_rules(
    grammar: Grammar, values: Iterable[Case], end: str, without: Sequence[str] = ()
) -> list[str]:
    """The strings among the values, as they are, each with the marker that ends it."""
    rules, texts = [], []
    for case in values:
        types, listed = allowed_types(case), listed_values(case)
        if "string" in types:
            if listed is None:
                text = grammar.text(without=[end.strip(), *without])
                rules.append(grammar.lexeme(" & ".join([text, *string_limits(case)])))
            texts += [value for value in listed or () if isinstance(value, str)]
    if texts:
        rules.append(grammar.lexeme(either(map(literal, texts))))
    return [grammar.through(end, rule) for rule in rules]


def string_limits(case: Case) -> list[str]:
    limits = []
    for schema in case:
        if "minLength" in schema or "maxLength" in schema:
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            limits.append(regex(f"(?s:.{{{least},{most}}})"))
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else ANY
            after = "" if pattern.endswith("$") else ANY
            limits.append(f"({before} {regex(pattern)} {after})")
    return limits


def json_rule(grammar: Grammar, schema: Schema, root: Schema, types: Iterable[str]) -> str:
    """The values of those types, as JSON."""
    shared = {"$defs": root.get("$defs", {})} if '"$ref"' in json.dumps(schema) else {}
    return grammar.json({"allOf": [schema, {"type": sorted(types)}], **shared})


def one_of(rules: Iterable[str]) -> str:
    if not (distinct := dict.fromkeys(rules)):
        raise ValueError("no arguments match the schema")
    return either(distinct)
