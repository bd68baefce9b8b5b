"""Finds the keywords for which a schema does not compile, by leaving some out and trying again."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from shunter.chat.tools import Schema
from shunter.generation.schemas.restating import Place, Restater


@dataclass(frozen=True, slots=True)
class Fault:
    place: Place
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place[1]} at {self.path:.300}: {self.reason}"


def faults(restater: Restater, attempt: Callable[[Schema], object]) -> Iterator[Fault]:
    """The schema compiles without these. `attempt` raises `ValueError` for one that does not.

    Keywords are put back in order, by halves, so each fault costs a few tries.
    """

    def reason(without: Collection[Place]) -> str:
        try:
            # Members that have lost their keywords overlap, which is no fault of their `oneOf`.
            attempt(restater.restate(without, exclusive=False))
        except ValueError as error:
            return str(error)
        return ""

    def search(places: list[Place]) -> Iterator[Fault]:
        if not (why := reason(absent.difference(places))):
            absent.difference_update(places)
        elif len(places) == 1:
            yield Fault(places[0], paths[places[0]], why)
        else:
            yield from search(places[: len(places) // 2])
            yield from search(places[len(places) // 2 :])

    paths = restater.places()
    absent = set(paths)
    if paths:
        yield from search(list(paths))
