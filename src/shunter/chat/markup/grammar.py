"""Composes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping

from shunter.chat.tools import Schema, Tool

ANY = "/(?s:.*)/"
"""Any text. It holds no special token."""
SPACE = r"/[ \n]{1,4}/?"

_JSON_SPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,24}"
"""Enough to indent with. A model that favours white space must not be left to write it for ever."""


class Grammar:
    """Each method returns an expression. Special tokens are not text, so markers need its help."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens
        self._rules: list[str] = []
        self._parts: list[dict[str, object]] = []

    def source(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        try:
            return json.dumps({"grammars": [main, *self._parts]})
        except TypeError as error:  # A schema that comes from Python can hold anything.
            raise ValueError(error) from None

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        """A lazy rule is all text, and ends as soon as it can."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {expression}")
        return name

    def lexeme(self, expression: str) -> str:
        """Only here can text be intersected with `&` and negated with `~`."""
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def marker(self, marker: str) -> str:
        return f"<[{self._special[marker]}]>" if marker in self._special else literal(marker)

    def through(self, marker: str, text: str = ANY) -> str:
        """Text, and the marker that ends it."""
        if marker in self._special:
            return f"{text} {self.marker(marker)}"
        return self.rule(f"{text} {literal(marker)}", lazy=True)

    def text(self, *, without: Iterable[str] = (), not_opening: Iterable[str] = ()) -> str:
        banned = [f"{ANY} {literal(marker)}" for marker in without]
        banned += [rf"/\s*/ {literal(marker)}" for marker in not_opening]
        return self.lexeme(" & ".join([ANY, *(f"~({start} {ANY})" for start in banned)]))

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        """If `lenient`, keywords that cannot be enforced are skipped instead of being errors."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self._part(json_schema={**schema, "x-guidance": options})

    def arguments(self, tool: Tool) -> str:
        """A tool takes only the arguments that it lists, unless its schema says otherwise."""
        closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
        return self.json({**closed, **tool.parameters, "type": "object"}, lenient=not tool.strict)

    def lark(self, source: str) -> str:
        return self._part(lark_grammar=source)

    def _part(self, **definition: object) -> str:
        name = f"g{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # Most servers never need the library.

    return f"/{regex_to_lark(pattern, 'dw')}/"
