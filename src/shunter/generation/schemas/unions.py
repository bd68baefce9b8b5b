"""Tells whether the members of a `oneOf` exclude each other, which makes it an `anyOf`."""

from collections.abc import Iterator, Sequence

from shunter.chat.markup.allowance import Allowance
from shunter.chat.tools import Schema
from shunter.generation.schemas.references import References

_DEEPEST = 16


class Union:
    """Members are apart if they differ in type, or are objects that differ in a tag.

    Pydantic leaves a tag optional if it has a default, and still needs it to choose the member.
    """

    def __init__(
        self, members: Sequence[object], references: References, allowance: Allowance
    ) -> None:
        self._references = references
        self._allowance = allowance
        cases = [list(self._cases(member)) for member in members]
        objects = [[case for case in member if case.get("type") == "object"] for member in cases]
        objects = list(filter(None, objects))
        names = _properties(objects[0][0]) if len(objects) > 1 else ()
        tag = next((name for name in names if self._tells_apart(name, objects)), None)
        self.tags = () if tag is None else (tag,)
        """The property that has to be written for the members to be apart."""
        types = [{_type(case) for case in member} - {"object"} for member in cases]
        self.apart = (len(objects) < 2 or tag is not None) and _disjoint(types)

    def _cases(self, schema: object, depth: int = 0) -> Iterator[Schema]:
        """Schemas of which each instance matches at least one."""
        self._allowance.check()
        if not isinstance(schema, dict) or depth > _DEEPEST:
            yield {}
        elif "$ref" in schema:
            yield from self._cases(self._references.target(schema), depth + 1)
        elif isinstance(members := schema.get("anyOf", schema.get("oneOf")), list):
            for member in members:
                yield from self._cases(member, depth + 1)
        else:
            yield schema

    def _tells_apart(self, name: str, members: list[list[Schema]]) -> bool:
        def values(member: list[Schema]) -> set[object]:
            tags = (tag for case in member for tag in self._cases(_properties(case).get(name)))
            return {value for tag in tags for value in _values(tag)}

        return _disjoint([values(member) for member in members])


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _type(schema: Schema) -> object:
    name = schema.get("type")
    return ("number" if name == "integer" else name) if isinstance(name, str) else None


def _values(schema: Schema) -> list[object]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return [None]
    return [value if isinstance(value, str | int | float) else None for value in values]


def _disjoint(sets: Sequence[set[object]]) -> bool:
    """`None` stands for anything."""
    everything = set[object]().union(*sets)
    return None not in everything and len(everything) == sum(map(len, sets))
