"""Restates a schema's patterns as ones that match a whole string, and never look ahead."""

from collections.abc import Sequence

from shunter.generation.schemas.automata import flattened
from shunter.generation.schemas.syntax import (
    ANYTHING,
    Anchor,
    Branch,
    Group,
    LookAhead,
    Unreadable,
    parse,
    spell,
)


def restated(pattern: str) -> list[str]:
    """A string has to match them all. What cannot be restated is left for the library to judge."""
    try:
        return [f"^(?:{part})$" for part in _parts(parse(pattern))]
    except (Unreadable, RecursionError):
        return [pattern]


def intersection(patterns: Sequence[str]) -> str | None:
    """One pattern for the strings that match them all, if it can be had."""
    try:
        groups = [parse(pattern) for pattern in patterns]
        if len(groups) == 1 and len(parts := _parts(groups[0])) == 1:
            return f"^(?:{parts[0]})$"
        return f"^(?:{flattened(tuple(LookAhead(_searching(g), False) for g in groups))})$"
    except (Unreadable, RecursionError):
        return patterns[0] if len(patterns) == 1 else None


def _parts(pattern: Group) -> list[str]:
    """Look-aheads at the start stay apart: together, their states would multiply."""
    match pattern.branches:
        case [(Anchor.START, *rest)]:
            parts = []
            while rest and isinstance(ahead := rest[0], LookAhead):
                whole = flattened((ahead,)) if ahead.negated else _whole(ahead.group)
                parts.append(whole)
                del rest[0]
            return [*parts, _whole(Group((tuple(rest),)))]
    return [_whole(_searching(pattern))]


def _searching(pattern: Group) -> Group:
    """A pattern may match anywhere, unless it is anchored."""
    return Group(
        tuple(
            branch[1:] if branch[:1] == (Anchor.START,) else (ANYTHING, *branch)
            for branch in pattern.branches
        )
    )


def _whole(group: Group) -> str:
    """Matches the whole of any text that begins with a match."""

    def one(branch: Branch) -> str:
        whole = branch[:-1] if branch[-1:] == (Anchor.END,) else (*branch, ANYTHING)
        return spell(Group((whole,))) or flattened(branch)

    return "|".join(map(one, group.branches))
