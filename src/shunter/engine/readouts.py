"""Has the engine read many sequences for their hidden states, and reduces each as it arrives."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import islice
from typing import TypeVar

from shunter.engine.engine import Engine
from shunter.engine.request import Request, Update
from shunter.errors import EngineError, OverloadedError
from shunter.plan import Floats

T = TypeVar("T")

Reduce = Callable[[Request, Floats], T]


class Readouts:
    """Shares the engine among the calls of one event loop. Cancelling a call stops its work."""

    def __init__(self, engine: Engine, most_at_once: int) -> None:
        """A call has only so many sequences in the engine, and other calls' go in between."""
        limits = engine.limits
        self._engine = engine
        self._turns = asyncio.Semaphore(limits.sequences)
        self._capacity = limits.sequences + limits.queue
        self._admitted = 0
        # Few enough that the engine never turns away a call that it has begun.
        self._at_once = min(most_at_once, self._capacity // limits.sequences)
        self._workers = ThreadPoolExecutor(2, "shunter-readouts")

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """A call must hold one to `read`."""
        if self._admitted >= self._capacity:
            raise OverloadedError
        self._admitted += 1
        try:
            async with self._turns:
                yield
        finally:
            self._admitted -= 1

    async def in_worker(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def read(self, requests: Sequence[Request], reduce: Reduce[T]) -> list[T]:
        """In the order of the requests, whatever that of their arrival."""
        loop, unsent = asyncio.get_running_loop(), iter(requests)
        arrivals: asyncio.Queue[Update] = asyncio.Queue()
        pending: set[Request] = set()
        results: dict[Request, T] = {}

        def deliver(update: Update) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(arrivals.put_nowait, update)

        def top_up() -> None:
            if more := list(islice(unsent, self._at_once - len(pending))):
                self._engine.submit(more, deliver)
                pending.update(more)

        def absorb(updates: list[Update]) -> None:
            results.update((each.request, reduce(each.request, _rows(each))) for each in updates)

        try:
            top_up()
            while pending:
                updates = [await arrivals.get()]
                updates += [arrivals.get_nowait() for _ in range(arrivals.qsize())]
                pending.difference_update(update.request for update in updates)
                top_up()
                await loop.run_in_executor(self._workers, absorb, updates)
        finally:
            for request in pending:
                self._engine.cancel(request)
        return [results[request] for request in requests]


def read_each(engine: Engine, requests: Sequence[Request], reduce: Reduce[T]) -> Iterator[T]:
    """The same for a thread, which waits."""
    for start in range(0, len(requests), size := engine.limits.sequences):
        for update in engine.complete(requests[start : start + size]):
            yield reduce(update.request, _rows(update))


def _rows(update: Update) -> Floats:
    if update.rows is None:
        raise EngineError(update.error or "The request was cancelled.")
    return update.rows
