"""Rewrites a schema so that whatever matches the result is valid under the original.

The result has no annotations, its references all point into one flat `$defs`, and its strings have
patterns in place of formats.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from shunter.chat.markup.allowance import Allowance
from shunter.chat.markup.grammar import MAX_SOURCE_LENGTH
from shunter.chat.tools import Schema
from shunter.errors import RequestError
from shunter.generation.schemas.formats import format_pattern
from shunter.generation.schemas.patterns import intersection, restated
from shunter.generation.schemas.references import References
from shunter.generation.schemas.unions import Union

MAX_OPTIONAL_PROPERTIES = 2048
"""Of one object. The time to compile them grows with the square of their number."""

Place = tuple[int, str]
"""A keyword, and the identity of the schema that has it."""

_LONGEST_PATH = 200
_LARGEST_NUMBER = 10**18
_LONGEST = 1 << 31
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNENFORCED: dict[str, tuple[object, ...]] = {
    "not": (False,),
    "if": (),
    "contains": (),
    "uniqueItems": (False,),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "$dynamicRef": (),
    "$recursiveRef": (),
}
"""Each with the values at which it asks for nothing."""
# Of two keywords that contradict each other, the later one here is taken to be at fault.
_KEYWORDS = (
    *("type", "$ref", "allOf", "required", "properties", "anyOf", "oneOf", "const", "enum"),
    *("patternProperties", "additionalProperties", "propertyNames"),
    *("prefixItems", "items", "additionalItems", *_BOUNDS, "multipleOf"),
    *(f"{end}{what}" for what in ("Properties", "Items", "Length") for end in ("min", "max")),
    *("format", "contentEncoding", "pattern", *_UNENFORCED),
)
_RANKS = {keyword: rank for rank, keyword in enumerate(_KEYWORDS)}


class Restater:
    """Unless it is `strict`, it skips what is known to be beyond the library.

    If `closed`, an object that lists properties gets no others. `patterns` remembers their
    restatements, and can be shared.
    """

    def __init__(
        self,
        root: Schema,
        allowance: Allowance,
        patterns: dict[str, list[str]],
        *,
        strict: bool,
        closed: bool,
    ) -> None:
        self.dropped: set[Place] = set()
        self._root = root
        self._allowance = allowance
        self._patterns = patterns
        self._strict = strict
        self._closed = closed
        self._references = References(root)
        self._walk = _Walk()

    def restate(self, without: Collection[Place] = (), *, exclusive: bool = True) -> Schema:
        """Raises `ValueError` for what is malformed or cannot be enforced.

        Unless it is `exclusive`, an instance may match several members of a `oneOf`.
        """
        return self._run(_Walk(without, exclusive and self._strict, forgiving=not self._strict))

    def places(self) -> dict[Place, str]:
        """Every keyword that constrains, after those that lead to it, with the way there."""
        self._run(walk := _Walk(forgiving=True))
        return walk.paths

    def _run(self, walk: "_Walk") -> Schema:
        self._walk = walk
        result = self._schema(self._root, "#", ())
        # The list grows meanwhile. Recursion would overflow on a long chain of references.
        definitions = {f"d{i}": self._schema(*target) for i, target in enumerate(walk.targets)}
        whole = result if isinstance(result, dict) else {"allOf": [result]}
        return {**whole, "$defs": definitions} if definitions else whole

    def _schema(self, schema: object, path: str, tags: tuple[str, ...] = ()) -> Schema | bool:
        """`tags` are properties that the object must have, to tell it from others in a union."""
        self._allowance.check()
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            return self._refuse(f"{path} is not a schema")
        given = {
            keyword: schema[keyword]
            for keyword in sorted(_RANKS.keys() & schema.keys(), key=_RANKS.__getitem__)
            if (schema[keyword] is not None or keyword == "const")
            and (id(schema), keyword) not in self._walk.without
            and (id(schema), keyword) not in self.dropped
        }
        for keyword in given:
            self._walk.paths.setdefault((id(schema), keyword), path)
        if given.get("not") in (True, {}):
            return False
        result: Schema = {}
        also: list[Schema | bool] = []
        for keyword, value in given.items():
            try:
                if keyword == "propertyNames":
                    also += self._limit_names(value, result)
                    continue
                for part in self._keyword(keyword, value, schema, given, path, tags):
                    if part.keys() & result.keys():
                        also.append(part)
                    else:
                        result |= part
            except ValueError:
                if not self._walk.forgiving:
                    raise
        if also:
            result["allOf"] = [*result.get("allOf", ()), *also]
        return self._finished(result, tags)

    def _keyword(
        self,
        keyword: str,
        value: Any,
        schema: Schema,
        given: Schema,
        path: str,
        tags: tuple[str, ...],
    ) -> Iterator[Schema]:
        """The schemas that together say what one keyword does."""
        here = f"{path[-_LONGEST_PATH:]}/{keyword}"
        match keyword, value:
            case "$ref", _:
                yield {"$ref": self._reference(schema, tags)}
            case "allOf" | "anyOf" | "oneOf", [*members]:
                if keyword == "oneOf":
                    union = Union(members, self._references, self._allowance)
                    tags = tuple(dict.fromkeys((*tags, *union.tags)))
                    keyword = "oneOf" if self._walk.exclusive and not union.apart else "anyOf"
                yield {
                    keyword: [self._schema(m, f"{here}/{i}", tags) for i, m in enumerate(members)]
                }
            case "properties", dict():
                yield {keyword: {k: self._schema(v, f"{here}/{k}") for k, v in value.items()}}
            case "patternProperties", dict():
                yield {
                    keyword: {_one_pattern([k]): self._schema(v, here) for k, v in value.items()}
                }
            case "prefixItems" | "items", [*members]:
                yield {
                    "prefixItems": [self._schema(m, f"{here}/{i}") for i, m in enumerate(members)]
                }
            case "additionalItems", _:
                if isinstance(given.get("items"), list):
                    yield {"items": self._schema(value, here)}
            case "additionalProperties" | "items", _:
                yield {keyword: self._schema(value, here)}
            case "format" | "contentEncoding" | "pattern", _:
                if pattern := _pattern(keyword, given):
                    if pattern not in self._patterns:
                        self._patterns[pattern] = restated(pattern)
                    yield from ({"pattern": part} for part in self._patterns[pattern])
            case "maxLength" | "maxItems" | "maxProperties", int() | float() if value >= _LONGEST:
                pass  # No answer is that long.
            case _, int() | float() if keyword in _BOUNDS and abs(value) > _LARGEST_NUMBER:
                if (value < 0) != keyword.endswith("inimum"):
                    raise ValueError(f"it is beyond {_LARGEST_NUMBER:.0e}")
                yield {keyword: max(-_LARGEST_NUMBER, min(value, _LARGEST_NUMBER))}
            case "required", [*names] if all(isinstance(name, str) for name in names):
                yield {keyword: names}
            case "required", bool():
                pass  # A note in a property's own schema, as in the third draft.
            case (("allOf" | "anyOf" | "oneOf" | "prefixItems" | "required"), _):
                raise ValueError("it is not a list of the right kind")
            case "properties" | "patternProperties", _:
                raise ValueError("it is not an object")
            case _ if keyword in _UNENFORCED:
                if value not in _UNENFORCED[keyword]:
                    raise ValueError("no grammar can say that")
            case _, float() if value.is_integer() and keyword.startswith(("min", "max")):
                yield {keyword: int(value)}
            case _:
                yield {keyword: value}

    def _finished(self, schema: Schema, tags: tuple[str, ...]) -> Schema:
        listed = schema.get("properties", {})
        if missing := [t for t in tags if t in listed and t not in schema.get("required", ())]:
            schema["required"] = [*schema.get("required", ()), *missing]
        if len(listed.keys() - schema.get("required", ())) > MAX_OPTIONAL_PROPERTIES:
            raise RequestError(
                f"An object can have at most {MAX_OPTIONAL_PROPERTIES:,} optional properties"
            )
        if self._closed and schema.keys() & {"properties", "patternProperties"}:
            schema.setdefault("additionalProperties", False)
        return schema

    def _refuse(self, reason: str) -> bool:
        if not self._walk.forgiving:
            raise ValueError(reason)
        return True

    def _reference(self, schema: Schema, tags: tuple[str, ...]) -> str:
        if (target := self._references.target(schema)) is None:
            raise ValueError(f"the schema has no {str(schema['$ref'])[:200]}")
        walk = self._walk
        number = walk.numbers.setdefault((id(target), tags), len(walk.targets))
        if number == len(walk.targets):
            walk.targets.append((target, schema["$ref"], tags))
        return f"#/$defs/d{number}"

    def _limit_names(self, names: object, result: Schema) -> list[Schema]:
        """What has to hold beside the object's own schema, unless that can be narrowed in place."""
        if isinstance(names, dict) and _RANKS.keys() & names.keys() == {"$ref"}:
            names = self._references.target(names)
        if (listed := _listed_names(names)) is not None:
            return [{"properties": dict.fromkeys(listed, True), "additionalProperties": False}]
        if not (limits := _name_patterns(names)):
            return []
        if "patternProperties" not in result:
            only = {_one_pattern(limits): True}
            return [{"patternProperties": only, "additionalProperties": False}]
        # The library cannot intersect two of these if their patterns overlap.
        if result.get("properties") or result.get("required"):
            raise ValueError("it stands beside both named properties and patternProperties")
        narrowed = {}
        for pattern, member in result["patternProperties"].items():
            self._allowance.check()
            narrowed[_one_pattern([pattern, *limits])] = member
        result |= {"patternProperties": narrowed, "additionalProperties": False}
        return []


@dataclass(slots=True)
class _Walk:
    """One pass over a schema."""

    without: Collection[Place] = ()
    exclusive: bool = False
    forgiving: bool = False
    paths: dict[Place, str] = field(default_factory=dict)
    targets: list[tuple[object, str, tuple[str, ...]]] = field(default_factory=list)
    numbers: dict[tuple[int, tuple[str, ...]], int] = field(default_factory=dict)


def _pattern(keyword: str, schema: Schema) -> str | None:
    value = schema[keyword]
    if keyword != "pattern":
        return format_pattern(value, beside_pattern="pattern" in schema)
    if not isinstance(value, str) or len(value) > MAX_SOURCE_LENGTH:
        raise ValueError(f"it is not a string of at most {MAX_SOURCE_LENGTH:,} characters")
    return value


def _one_pattern(patterns: list[str]) -> str:
    if sum(map(len, patterns)) > MAX_SOURCE_LENGTH or not (pattern := intersection(patterns)):
        raise ValueError("its limits on names are too intricate")
    return pattern


def _name_patterns(schema: object) -> list[str]:
    if schema is True:
        return []
    known = {"type", "format", "pattern", "minLength", "maxLength"}
    if not isinstance(schema, dict) or (_RANKS.keys() & schema.keys()) - known:
        raise ValueError("only a list of names, a pattern, a format or a length can be kept")
    patterns = [_pattern(keyword, schema) for keyword in ("format", "pattern") if keyword in schema]
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"^[^]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}$")
    return list(filter(None, patterns))


def _listed_names(schema: object) -> list[str] | None:
    if schema is False:
        return []
    if not isinstance(schema, dict) or (_RANKS.keys() & schema.keys()) - {"type", "const", "enum"}:
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    return [value if isinstance(value, str) else json.dumps(value) for value in values]
