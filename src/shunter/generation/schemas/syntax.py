"""Reads a schema's `pattern`, in ECMAScript's syntax, and spells its parts in Rust's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

LAST_CHARACTER = 0x10FFFF
Ranges = tuple[tuple[int, int], ...]
"""Of code points, with both ends included: sorted, and apart."""


class Unreadable(ValueError):
    """The pattern is malformed, or has something that is not modelled here."""


class Anchor(Enum):
    START = "^"
    END = "$"


@dataclass(frozen=True, slots=True, eq=False)
class Characters:
    ranges: Ranges


@dataclass(frozen=True, slots=True, eq=False)
class Verbatim:
    """A class with a Unicode property in it, whose characters only the library knows."""

    text: str


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    branches: "tuple[Branch, ...]"


@dataclass(frozen=True, slots=True, eq=False)
class LookAhead:
    group: Group
    negated: bool


@dataclass(frozen=True, slots=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


Node = Anchor | Characters | Verbatim | Group | LookAhead | Repeat
Branch = tuple[Node, ...]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def _complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), LAST_CHARACTER]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def _of(characters: str, *spans: str) -> Ranges:
    return merged((ord(span[0]), ord(span[-1])) for span in (*characters, *spans))


ANYTHING = Repeat(Characters(_complement(())), 0, None)
_DOT = Characters(_complement(_of("\n\r\u2028\u2029")))
_CLASSES = {
    "d": _of("", "09"),
    "w": _of("_", "09", "AZ", "az"),
    "s": _of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff", "\t\r", "\u2000\u200a"),
}
_CLASSES |= {name.upper(): _complement(ranges) for name, ranges in _CLASSES.items()}
_CONTROLS = dict(zip("0tnvfr", "\0\t\n\v\f\r", strict=True))
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_CHARACTER = r"\\[xupP]\{[^{}]*\}|\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\.|[^\\]"
_MEMBER = re.compile(_CHARACTER, re.DOTALL)
_TOKEN = re.compile(
    r"(?P<open>\((?:\?(?:[:=!]|P?<\w+>))?)"
    r"|(?P<repeat>[*+?]|\{(?P<least>[0-9]{1,9})(?:,(?P<most>[0-9]{0,9}))?\})\??"
    rf"|(?P<set>\[(?:\\.|[^\]\\])*+\])|{_CHARACTER}|\\",
    re.DOTALL,
)
_DEEPEST = 64


def parse(pattern: str) -> Group:
    opened: list[tuple[str, list[list[Node]]]] = []
    branches: list[list[Node]] = [[]]
    for token in _TOKEN.finditer(pattern):
        text, branch = token[0], branches[-1]
        if token["open"] and len(opened) < _DEEPEST:
            opened.append((text, branches))
            branches = [[]]
        elif text == ")" and opened:
            group = Group(tuple(map(tuple, branches)))
            opener, branches = opened.pop()
            ahead = opener in ("(?=", "(?!")
            branches[-1].append(LookAhead(group, opener == "(?!") if ahead else group)
        elif text == "|":
            branches.append([])
        elif token["repeat"] and branch and not isinstance(branch[-1], Repeat):
            branch[-1] = Repeat(branch[-1], *_bounds(token))
        elif token["open"] or token["repeat"] or text in (")", "["):
            raise Unreadable(text)
        elif text in ("^", "$", r"\A", r"\z", r"\Z"):
            branch.append(Anchor.START if text in ("^", r"\A") else Anchor.END)
        elif text.startswith((r"\p", r"\P")):
            branch.append(_verbatim(text))
        elif token["set"]:
            branch.append(_set(text))
        else:
            branch.append(_DOT if text == "." else Characters(_character(text)))
    if opened:
        raise Unreadable("(")
    return Group(tuple(map(tuple, branches)))


def _bounds(token: re.Match[str]) -> tuple[int, int | None]:
    if token["least"] is None:
        return _REPEATS[token["repeat"]]
    least = int(token["least"])
    most = None if token["most"] == "" else int(token["most"] or least)
    if most is not None and most < least:
        raise Unreadable(token[0])
    return least, most


def _verbatim(text: str) -> Verbatim:
    if "{" not in text:
        raise Unreadable(text)
    return Verbatim(text)


def _set(text: str) -> Characters | Verbatim:
    negated = text.startswith("[^")
    members = _MEMBER.findall(text, 1 + negated, len(text) - 1)
    if re.search(r"\[:\^?[a-z]+:\]", text):  # POSIX's classes, which the library reads.
        raise Unreadable(text)
    if any(member.startswith((r"\p", r"\P")) for member in members):
        return _verbatim(text)
    ranges: list[tuple[int, int]] = []
    members.reverse()
    while members:
        first = _character(members.pop())
        if len(members) > 1 and members[-1] == "-":
            last = _character(members[-2])
            # Beside a class such as \w, a hyphen stands for itself.
            if all(len(end) == 1 and end[0][0] == end[0][1] for end in (first, last)):
                if first > last:
                    raise Unreadable(text)
                first = ((first[0][0], last[0][0]),)
                del members[-2:]
        ranges += first
    return Characters(_complement(merged(ranges)) if negated else merged(ranges))


def _character(text: str) -> Ranges:
    if not text.startswith("\\"):
        return _of(text)
    name = text[1:]
    if name in _CLASSES:
        return _CLASSES[name]
    if re.fullmatch(r"[xu]\{?[0-9A-Fa-f]+\}?", name):
        code = int(name[1:].strip("{}"), 16)
        if code <= LAST_CHARACTER:
            return ((code, code),)
    elif name in _CONTROLS or (len(name) == 1 and not (name.isascii() and name.isalnum())):
        return _of(_CONTROLS.get(name, name))
    raise Unreadable(text)


def spell(node: Node) -> str | None:
    """None if it has an anchor or a look-ahead in it."""
    match node:
        case Characters(ranges):
            return spell_ranges(ranges)
        case Verbatim(text):
            return text
        case Group(branches):
            texts = [[spell(part) for part in branch] for branch in branches]
            if not any(None in parts for parts in texts):
                return f"(?:{'|'.join(''.join(filter(None, parts)) for parts in texts)})"
        case Repeat(part, least, most) if repeated := spell(part):
            return f"{repeated}{{{least},{'' if most is None else most}}}"
    return None


def spell_ranges(ranges: Ranges) -> str:
    def one(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    # Surrogates are not characters, so Rust cannot name them.
    ranges = _complement(merged([*_complement(ranges), (0xD800, 0xDFFF)]))
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return one(ranges[0][0])
    spans = (one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)
    return f"[{''.join(spans) or 'a&&b'}]"
