"""Calls that give the tool's name in their markup, and then its arguments in some notation.

opener before_name NAME aside after_name ARGUMENTS after_arguments closer
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shunter.chat.markup import phrases
from shunter.chat.markup.fragments import Transcript
from shunter.chat.markup.grammar import Grammar, either, literal
from shunter.chat.markup.scanner import Scanner, Steps, discard
from shunter.chat.markup.tagged import Escape
from shunter.chat.tools import Schema, Tool, ToolUse


class Notation(Protocol):
    """How the arguments of one call are written."""

    @property
    def markers(self) -> tuple[str, ...]: ...

    @property
    def start(self) -> str:
        """What any arguments begin with. Empty if nothing is certain."""

    def read(self, scanner: Scanner, out: Transcript, schema: Schema) -> Steps[None]:
        """Writes a JSON object, and leaves it open if the reply is cut."""

    def rule(self, grammar: Grammar, schema: Schema) -> str: ...

    def spell(self, arguments: Mapping[str, Any], escape: Escape) -> str: ...


@dataclass(frozen=True, slots=True)
class Json:
    markers: tuple[str, ...] = ()
    start: str = "{"

    def read(self, scanner: Scanner, out: Transcript, schema: Schema) -> Steps[None]:
        yield from scanner.json(out.write)

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        return grammar.json(schema)

    def spell(self, arguments: Mapping[str, Any], escape: Escape) -> str:
        return escape(json.dumps(arguments, ensure_ascii=False))


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedCalls:
    """The opener is exact. The other texts are phrases."""

    opener: str
    before_name: str = ""
    aside: str = ""
    """A call's number or id, which nobody needs and models can leave out."""
    after_name: str = ""
    notation: Notation = Json()
    after_arguments: str = ""
    closer: str = ""
    separator: str = ""
    grouped: bool = False
    """All the calls stand between one opener and one closer. Otherwise each has its own."""
    commonplace: bool = False
    """The opener occurs in ordinary code too, so it announces nothing."""
    shortcuts: tuple[str, ...] = ()
    ends_thought: bool = False
    terminators: tuple[str, ...] = ()
    bare: bool = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    @property
    def inner_markers(self) -> tuple[str, ...]:
        around = (self.before_name, self.aside, self.after_name, self.after_arguments, self.closer)
        return (*filter(None, around), *self.notation.markers)

    def read(
        self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool], *, announced: bool
    ) -> Steps[None]:
        while name := (yield from self._read_name(scanner)):
            if not (yield from self._is_call(scanner, name in tools, announced)):
                break
            out.begin_call(name)
            schema = tools[name].parameters if name in tools else {}
            yield from self.notation.read(scanner, out, schema)
            yield from phrases.read(scanner, self.after_arguments)
            if not (self.grouped or self.before_name):
                break
            if (yield from phrases.read(scanner, self.separator)) is None:
                break
        yield from phrases.read(scanner, self.closer)

    def rule(self, grammar: Grammar, use: ToolUse) -> str:
        def phrase(text: str) -> str:
            return phrases.rule(grammar, text)

        middle = (f"({phrase(self.aside)})? " if self.aside else "") + phrase(self.after_name)
        named = either(
            f"{literal(name)} {middle} {self.notation.rule(grammar, tool.parameters)}"
            for name, tool in use.tools.items()
        )
        call = grammar.rule(f"{phrase(self.before_name)} {named} {phrase(self.after_arguments)}")
        others = f"({phrase(self._between)} {call})*" if use.parallel else ""
        return f"{call} {others} {phrase(self.closer)}"

    def spell(self, calls: Sequence[Mapping[str, Any]], escape: Escape) -> str:
        spelt = (
            phrases.spell(self.before_name, index)
            + escape(call["name"])
            + phrases.spell(self.aside + self.after_name, index)
            + self.notation.spell(call["arguments"], escape)
            + self.after_arguments
            for index, call in enumerate(calls)
        )
        return self.opener + self._between.join(spelt) + self.closer

    @property
    def _between(self) -> str:
        return self.separator if self.grouped else self.closer + self.separator + self.opener

    def _read_name(self, scanner: Scanner) -> Steps[str]:
        """Nothing if no call begins here."""
        if (yield from phrases.read(scanner, self.before_name)) is None:
            return ""
        if not (name := (yield from scanner.word())):
            return ""
        if self.aside == ":{index}":  # A name can have colons too, so the word has taken it.
            stem, _, index = name.rpartition(":")
            name = stem if index.isdigit() else name
        else:
            yield from phrases.read(scanner, self.aside)
        return "" if (yield from phrases.read(scanner, self.after_name)) is None else name

    def _is_call(self, scanner: Scanner, offered: bool, announced: bool) -> Steps[bool]:
        """After a name, tells a call from prose that mentions the markup."""
        if not offered and (self.commonplace or not announced):
            return False
        yield from scanner.space(discard)
        follows = [self.notation.start]
        # With nothing but a word between two tags, that word has to be a tool's name.
        if offered or self.after_name.strip():
            if not (yield from scanner.peek()):
                return not scanner.cut
            for phrase in (self.after_arguments, self.closer):
                follows += phrases.words(phrase)[:1]
        return (yield from scanner.ahead(*follows)) is not None
