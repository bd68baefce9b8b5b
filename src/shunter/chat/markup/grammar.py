"""Composes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping

from shunter.chat.markup.allowance import Allowance
from shunter.chat.tools import Schema, Tool
from shunter.errors import RequestError

MAX_GRAMMAR_BYTES = 1 << 20
"""A request's schemas, patterns and tools together, as a grammar."""
MAX_SOURCE_LENGTH = 65_536
"""Of a pattern or a grammar, whose time to compile can grow with the square of its length."""

ANY = "/(?s:.*)/"
"""Any text. It holds no special token."""
SPACE = r"/[ \n]{1,4}/?"

_JSON_SPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,24}"
"""Enough to indent with. A model that favours white space must not be left to write it for ever."""


class Grammar:
    """Each method returns an expression. Special tokens are not text, so markers need its help.

    What is asked for twice is defined once. Schemas must be ones that the library can enforce.
    """

    def __init__(self, special_tokens: Mapping[str, int], allowance: Allowance) -> None:
        self._special = special_tokens
        self._allowance = allowance
        self._rules: dict[tuple[str, str, str], str] = {}
        self._parts: dict[str, str] = {}
        self._recursive: dict[Hashable, str] = {}
        self._pending: list[tuple[str, Callable[[], str]]] = []
        self._pieces: dict[str, list[str]] = {}
        self._size = 0

    def source(self, start: str) -> str:
        self._count(start)
        rules = []
        for name, body in self._pending:  # The list grows meanwhile.
            self._count(rule := f"{name}: {body()}")
            rules.append(rule)
        rules += [f"{name}{mode}: {body}" for (_, mode, body), name in self._rules.items()]
        main = json.dumps({"lark_grammar": "\n".join([f"start: {start}", *rules])})
        parts = (f'{{"name": "{name}", {body}}}' for body, name in self._parts.items())
        return f'{{"grammars": [{", ".join([main, *parts])}]}}'

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        """A lazy rule is all text, and ends as soon as it can."""
        return self._define("r", "[lazy]" if lazy else "", expression)

    def recursive(self, key: Hashable, body: Callable[[], str]) -> str:
        """A rule whose body is asked for only at the end, so that it can refer to itself."""
        if key not in self._recursive:
            self._recursive[key] = f"v{len(self._recursive)}"
            self._pending.append((self._recursive[key], body))
        return self._recursive[key]

    def lexeme(self, expression: str) -> str:
        """Only here can text be intersected with `&` and negated with `~`."""
        return self._define("T", "", expression)

    def marker(self, marker: str) -> str:
        """It can be a special token, or have some within it."""
        return self._sequence(self._split(marker))

    def through(self, marker: str, text: str = ANY) -> str:
        """Text, and the marker that ends it."""
        first, *rest = pieces = self._split(marker)
        if first in self._special:
            return f"{text} {self._sequence(pieces)}"
        if rest:
            return f"{self.lexeme(f'{text} {literal(first)}')} {self._sequence(rest)}"
        return self.rule(f"{text} {literal(marker)}", lazy=True)

    def text(self, *, without: Iterable[str] = (), not_opening: Iterable[str] = ()) -> str:
        banned = [f"{ANY} {literal(marker)}" for marker in without]
        banned += [rf"/\s*/ {literal(marker)}" for marker in not_opening]
        return self.lexeme(" & ".join([ANY, *(f"~({start} {ANY})" for start in banned)]))

    def json(self, schema: Schema, *, space: str | None = None) -> str:
        """`space` is a pattern for what may come between JSON's own tokens."""
        options = {"whitespace_pattern": _JSON_SPACE if space is None else space}
        return self._part("json_schema", {**schema, "x-guidance": options})

    def arguments(self, tool: Tool) -> str:
        return self.json(tool.parameters)

    def lark(self, source: str) -> str:
        return self._part("lark_grammar", source)

    def _split(self, marker: str) -> list[str]:
        """Into special tokens and the text between them."""
        if marker not in self._pieces:
            within = sorted((t for t in self._special if t in marker), key=len, reverse=True)
            pieces = re.split(f"({'|'.join(map(re.escape, within)) or '(?!)'})", marker)
            self._pieces[marker] = list(filter(None, pieces))
        return self._pieces[marker]

    def _sequence(self, pieces: list[str]) -> str:
        special = self._special
        return " ".join(f"<[{special[p]}]>" if p in special else literal(p) for p in pieces)

    def _define(self, kind: str, mode: str, body: str) -> str:
        self._count("" if (kind, mode, body) in self._rules else body)
        return self._rules.setdefault((kind, mode, body), f"{kind}{len(self._rules)}")

    def _part(self, kind: str, definition: object) -> str:
        try:
            body = f'"{kind}": {json.dumps(definition, separators=(",", ":"), ensure_ascii=False)}'
        except TypeError as error:  # A schema that comes from Python can hold anything.
            raise ValueError(error) from None
        self._count("" if body in self._parts else body)
        return "@" + self._parts.setdefault(body, f"g{len(self._parts)}")

    def _count(self, added: str) -> None:
        self._allowance.check()
        self._size += len(added.encode())
        if self._size > MAX_GRAMMAR_BYTES:
            raise RequestError(f"Schemas and tools together exceed {MAX_GRAMMAR_BYTES >> 20} MiB")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # Most servers never need the library.

    return f"/{regex_to_lark(pattern, 'dw')}/"
