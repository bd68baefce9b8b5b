"""Shares memory and cores among models. Nothing here waits, and nothing has state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from shunter.backends.limits import Demand

K = TypeVar("K")


def allowance(own: Demand, others: Iterable[Demand], budget: int, *, shared: bool) -> int:
    """The bytes that a model is loaded with.

    They set its context, so they follow from which models are served and never from which are
    loaded. Room is left for the others, smallest first, as far as they fit. What is then to spare
    goes to their caches in equal parts. A `shared` budget is the machine's free memory, of which
    other programs keep as much as they would beside one model.
    """
    squeezed = own.whole > budget
    base = own.least if squeezed else own.whole
    spare = budget - base
    # Every byte speeds up a model that streams its experts, so only small ones stay beside it.
    room, wishes = spare // 4 if squeezed else spare, []
    for other in sorted(others, key=lambda each: each.whole):
        if other.whole <= room:
            room, spare = room - other.whole, spare - other.whole
            wishes.append(other.most - other.whole)
    if shared:
        spare -= spare // (4 if squeezed else 2)
    for served, wish in enumerate(sorted(wishes)):
        spare -= 0 if squeezed else min(wish, spare // (1 + len(wishes) - served))
    return min(own.most, base + spare)


class Placement(NamedTuple, Generic[K]):
    evicted: list[K]
    """They take no more requests, and stop when they have finished those in hand."""
    started: list[K]


def place(
    budget: int, held: Mapping[K, int], evictable: Sequence[K], wanted: Mapping[K, int]
) -> Placement[K]:
    """`wanted` are in order of arrival, and `evictable` in the order in which to give them up.

    The others of `held` are stopping. A later arrival starts first only in memory that no earlier
    one is counting on.
    """
    placement, staying = Placement[K]([], []), list(evictable)
    free = budget - sum(held.values())
    free_later = budget - sum(held[each] for each in staying)
    for model, size in wanted.items():
        victims = _victims({each: held[each] for each in staying}, size - free_later)
        if victims is None:
            continue
        for victim in victims:
            staying.remove(victim)
            placement.evicted.append(victim)
            free_later += held[victim]
        free_later -= size
        if size <= free and model not in held:
            placement.started.append(model)
            free -= size
        free = min(free, free_later)  # What its victims will not give it, it takes from here.
    return placement


def _victims(sizes: Mapping[K, int], shortfall: int) -> list[K] | None:
    """The first that make it up, less any that a later and larger one has made needless."""
    victims = []
    for model, size in sizes.items():
        if shortfall > 0:
            victims.append(model)
            shortfall -= size
    if shortfall > 0:
        return None
    for model in victims[::-1]:
        if shortfall + sizes[model] <= 0:
            victims.remove(model)
            shortfall += sizes[model]
    return victims


def thread_shares(threads: int, busy: int) -> list[int]:
    """A limit for each busy model. One that is alone has none, which is written 0."""
    if busy == 1:
        return [0]
    return [max(1, (threads + index) // busy) for index in range(busy)]
