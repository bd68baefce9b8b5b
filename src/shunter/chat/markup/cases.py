"""Opens a schema's references and unions, for calls in which values are not written as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shunter.chat.tools import Schema

Case = list[Schema]
"""One way to match a schema: to match all of these, leaving their references and unions aside."""

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# These end the search through a schema that refers to itself.
_MOST_STEPS = 8192
_DEEPEST = 128


def cases(schema: object, root: Schema, steps: int = _MOST_STEPS) -> list[Case]:
    """The schema need not be well formed."""
    found: list[Case] = []

    def search(done: Case, pending: list[object], depth: int) -> bool:
        """False once the steps have run out."""
        nonlocal steps
        steps -= 1
        if steps < 0:
            return False
        match pending:
            case []:
                found.append(done)
                # Whoever asks will read these lists again for each case.
                steps -= sum(len(_list(one, key)) for one in done for key in ("enum", "type")) // 64
            case [first, *_] if first is False or depth + len(pending) > _DEEPEST:
                pass
            case [_Union(members), *rest]:
                return all(search(done, [member, *rest], depth + 1) for member in members)
            case [dict(first), *rest]:
                return search([*done, first], _parts(first, root) + rest, depth + 1)
            case [_, *rest]:
                return search(done, rest, depth)
        return True

    search([], [schema], 0)
    return found


@dataclass(frozen=True, slots=True)
class _Union:
    members: list[object]


def _parts(schema: Schema, root: Schema) -> list[object]:
    parts: list[object] = []
    if isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for step in reference.split("/", _DEEPEST)[1:]:
            target = target.get(step, {}) if isinstance(target, dict) else {}
        parts.append(target)
    parts += _list(schema, "allOf")[:_DEEPEST]
    return parts + [
        _Union(members) for key in ("anyOf", "oneOf") if (members := _list(schema, key))
    ]


def _list(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def property_schema(objects: Iterable[Case], key: str | None) -> Schema:
    """What a property's value can be in any of them. `None` stands for one that is not listed."""

    def one(schema: Schema) -> object:
        listed = schema.get("properties")
        if isinstance(listed, dict) and key in listed:
            return listed[key]
        return (
            schema.get("additionalProperties", True) if "patternProperties" not in schema else True
        )

    return {"anyOf": [{"allOf": [one(schema) for schema in case]} for case in objects]}


def listed_values(case: Case) -> list[Any] | None:
    lists = [[schema["const"]] for schema in case if "const" in schema]
    lists += [schema["enum"] for schema in case if isinstance(schema.get("enum"), list)]
    if len(lists) < 2:
        return lists[0] if lists else None
    common = set.intersection(*(set(map(repr, values)) for values in lists))
    return [value for value in lists[0] if repr(value) in common]


def allowed_types(case: Case) -> set[str]:
    return set(JSON_TYPES.values()) if (types := case_types(case)) is None else types


def case_types(case: Case) -> set[str] | None:
    """None if nothing says. An integer is a number."""
    sets = []
    for schema in case:
        if (
            names := [schema["type"]]
            if isinstance(schema.get("type"), str)
            else _list(schema, "type")
        ):
            sets.append({"number" if name == "integer" else str(name) for name in names})
    if (values := listed_values(case)) is not None:
        sets.append({JSON_TYPES.get(type(value), "string") for value in values})
    if not sets and any("properties" in schema for schema in case):
        return {"object"}
    return set.intersection(*sets) if sets else None
