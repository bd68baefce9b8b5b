"""A phrase is a stretch of a format's markup, as its template writes it.

The same phrase is read, enforced and spelt. Templates of one format differ in their line breaks, so
those are optional. A blank stands for a word that varies from call to call.
"""

import re
from functools import cache

from shunter.chat.markup.grammar import Grammar
from shunter.chat.markup.scanner import Scanner, Steps

_BLANKS = {"{index}": "/[0-9]{1,4}/", "{id}": "/[A-Za-z0-9_-]{1,32}/", "{type}": "/[a-z]{4,7}/"}
_BLANK = "|".join(map(re.escape, _BLANKS))


@cache
def words(phrase: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(rf"({_BLANK})|\s+", phrase)))


def read(scanner: Scanner, phrase: str) -> Steps[str | None]:
    """What fills its blank, if it has one. None if the phrase does not come next."""
    filling = ""
    for word in words(phrase):
        if word in _BLANKS:
            filling = yield from scanner.word()
        elif not (yield from scanner.symbol(word)):
            return None
    return filling


def rule(grammar: Grammar, phrase: str) -> str:
    def part(text: str) -> str:
        return r"/\n{1,2}/?" if "\n" in text else _BLANKS.get(text) or grammar.marker(text)

    return " ".join(map(part, filter(None, re.split(rf"({_BLANK}|\n+)", phrase))))


def spell(phrase: str, index: int) -> str:
    return phrase.replace("{index}", str(index)).replace("{id}", f"{index:09}")
