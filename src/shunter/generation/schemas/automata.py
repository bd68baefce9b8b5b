"""Rewrites a pattern that looks ahead as one that does not, by way of a finite automaton.

A state says what the rest of the text has to be. It is a union of intersections of conditions,
and a condition is a branch that must match from here on, or a state that must not.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from shunter.generation.schemas.syntax import (
    LAST_CHARACTER,
    Anchor,
    Branch,
    Characters,
    Group,
    LookAhead,
    Node,
    Ranges,
    Repeat,
    Unreadable,
    merged,
    spell_ranges,
)

# Together these hold one pattern to about half a second.
_MOST_STEPS = 200_000
_MOST_SETS = 256
_MOST_STATES = 512
_MOST_MOVES = 8192
_MOST_WRITTEN = 1 << 21


@dataclass(frozen=True, slots=True)
class _Not:
    state: "_State"


_State = frozenset[frozenset[Branch | _Not]]
_NEVER: _State = frozenset()
_ALWAYS: _State = frozenset([frozenset()])


def flattened(branch: Branch) -> str:
    """Matches the whole of exactly those texts that begin with a match of `branch`."""
    alphabet = _alphabet(branch)
    steps = _Steps()
    # Only the first state is at the start of the text, so it is never looked up.
    states = [_condition(branch)]
    numbers: dict[_State, int] = {}
    moves: list[list[int]] = []
    final: list[bool] = []
    for number, state in enumerate(states):
        steps.at_start = number == 0
        final.append(steps.after(state, None) == _ALWAYS)
        targets = [steps.after(state, ranges[0][0]) for ranges in alphabet]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        moves.append([numbers[target] for target in targets])
        if len(states) > _MOST_STATES or len(states) * len(alphabet) > _MOST_MOVES:
            raise Unreadable("too many states")
    return _expression(alphabet, moves, final)


class _Steps:
    """What remains to be matched after a character, or after `None`, the end of the text."""

    def __init__(self) -> None:
        self.at_start = False
        self._left = _MOST_STEPS

    def after(self, state: _State, code: int | None) -> _State:
        options = []
        for conditions in state:
            option = _ALWAYS
            for condition in conditions:
                if isinstance(condition, _Not):
                    option = self._both(option, _negation(self.after(condition.state, code)))
                else:
                    option = self._both(option, self._branch(condition, code, ()))
            options.append(option)
        return _union(options)

    def _branch(self, branch: Branch, code: int | None, loops: tuple[Branch, ...]) -> _State:
        self._spend(1 + len(branch) // 16 + len(loops))
        if not branch:
            return _ALWAYS
        rest = branch[1:]
        match branch[0]:
            case Characters(ranges):
                return _condition(rest) if code is not None and _has(ranges, code) else _NEVER
            case Anchor() as anchor:
                holds = self.at_start if anchor is Anchor.START else code is None
                return self._branch(rest, code, loops) if holds else _NEVER
            case Group(branches):
                return _union([self._branch(one + rest, code, loops) for one in branches])
            case LookAhead(group, negated):
                ahead = self._branch((group,), code, ())
                ahead = _negation(ahead) if negated else ahead
                return self._both(ahead, self._branch(rest, code, loops))
            case Repeat(node, least, most) if branch not in loops:
                options = [] if least else [self._branch(rest, code, loops)]
                if most != 0:
                    again = Repeat(node, max(least - 1, 0), most and most - 1)
                    options.append(self._branch((node, again, *rest), code, (*loops, branch)))
                return _union(options)
            case Repeat():  # It has gone round without reading anything.
                return _NEVER
        raise Unreadable("a Unicode property")

    def _both(self, one: _State, other: _State) -> _State:
        self._spend(len(one) * len(other))
        return frozenset(these | those for these in one for those in other)

    def _spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise Unreadable("too many steps")


def _has(ranges: Ranges, code: int) -> bool:
    after = bisect(ranges, (code, LAST_CHARACTER))
    return after > 0 and code <= ranges[after - 1][1]


def _condition(branch: Branch) -> _State:
    return frozenset([frozenset([branch])]) if branch else _ALWAYS


def _union(states: list[_State]) -> _State:
    return _ALWAYS if _ALWAYS in states else _NEVER.union(*states)


def _negation(state: _State) -> _State:
    if state in (_ALWAYS, _NEVER):
        return _ALWAYS - state
    return frozenset([frozenset([_Not(state)])])


def _sets(node: Node) -> Iterator[Ranges]:
    match node:
        case Characters(ranges):
            yield ranges
        case Group(branches):
            yield from (ranges for one in branches for part in one for ranges in _sets(part))
        case LookAhead(part) | Repeat(part):
            yield from _sets(part)


def _alphabet(branch: Branch) -> list[Ranges]:
    """The groups of characters that the branch cannot tell apart."""
    toggled: defaultdict[int, int] = defaultdict(int, {0: 0, LAST_CHARACTER + 1: 0})
    for index, ranges in enumerate(dict.fromkeys(_sets(Group((branch,))))):
        if index == _MOST_SETS:
            raise Unreadable("too many kinds of character")
        for low, high in ranges:
            toggled[low] ^= 1 << index
            toggled[high + 1] ^= 1 << index
    groups, inside, edges = defaultdict(list), 0, sorted(toggled)
    for low, end in pairwise(edges):
        inside ^= toggled[low]
        groups[inside].append((low, end - 1))
    return [tuple(ranges) for ranges in groups.values()]


def _alike(moves: list[list[int]], final: list[bool]) -> list[int]:
    """For each state, the first that accepts the same texts. This is Moore's algorithm."""
    names, before = [final.index(accepts) for accepts in final], None
    while names != before:
        first: dict[tuple[int, ...], int] = {}
        before = names
        names = [
            first.setdefault((before[state], *(before[target] for target in targets)), state)
            for state, targets in enumerate(moves)
        ]
    return names


def _expression(alphabet: list[Ranges], moves: list[list[int]], final: list[bool]) -> str:
    """Removes the states one by one, the least connected first, and labels the paths round them."""
    names, entry, exit_ = _alike(moves, final), -1, -2
    onward: dict[int, dict[int, str]] = {entry: {0: ""}}
    for state in sorted(set(names)):
        reads: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for ranges, target in zip(alphabet, moves[state], strict=True):
            reads[names[target]] += ranges
        onward[state] = {target: spell_ranges(merged(spans)) for target, spans in reads.items()}
        onward[state] |= {exit_: ""} if final[state] else {}
    sources = defaultdict(set)
    for state, paths in onward.items():
        for target in paths:
            sources[target].add(state)

    def growth(state: int) -> int:
        into = [len(onward[source][state]) for source in sources[state] - {state}]
        out = [len(label) for target, label in onward[state].items() if target != state]
        return sum(into) * (len(out) - 1) + sum(out) * (len(into) - 1)

    written = 0
    while len(onward) > 1:
        state = min((state for state in onward if state != entry), key=growth)
        paths = onward.pop(state)
        loop = f"(?:{paths.pop(state)})*" if state in paths else ""
        for target in paths:
            sources[target].discard(state)
        for source in sources.pop(state, set()) - {state}:
            before = onward[source].pop(state) + loop
            for target, after in paths.items():
                other = onward[source].get(target)
                label = before + after if other is None else f"(?:{other}|{before}{after})"
                written += len(label)
                if written > _MOST_WRITTEN:
                    raise Unreadable("too long")
                onward[source][target] = label
                sources[target].add(source)
    return onward[entry].get(exit_, spell_ranges(()))
