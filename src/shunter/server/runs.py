"""Carries the engine's updates over to the event loop, and each job's deltas to its reader."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from shunter.engine import Update
from shunter.errors import OverloadedError
from shunter.generation import Delta, Job
from shunter.server.expert_usage import ExpertUsage

MAX_BACKLOG = 4096
"""Deltas that may wait for a slow reader before its request is given up."""


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


class Run:
    """A job that the engine has been given. Used only on the event loop.

    Updates are absorbed as they arrive, whatever the reader is doing, so a stop string always
    stops the work promptly, and a reply that is not streamed wakes its task only once.
    """

    def __init__(
        self,
        id_: str,
        job: Job,
        streamed: bool,
        observe_gap: Callable[[float], None],
        experts: ExpertUsage,
    ) -> None:
        self.id = id_
        self.created = int(time.time())
        self.job = job
        self.experts = experts
        self.submitted = time.monotonic()
        self.first_update: float | None = None
        self._choices = {choice.request: choice for choice in job.choices}
        self._streamed = streamed
        self._observe_gap = observe_gap
        self._last_updates: dict[object, float] = {}
        self._backlog: list[Delta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def receive(self, update: Update, now: float) -> None:
        if self._error or self.job.finished:
            return
        self._time(update, now)
        try:
            deltas = self._absorb(update)
            if self._streamed:
                self._backlog += deltas
                if len(self._backlog) > MAX_BACKLOG:
                    raise OverloadedError("The stream was not read as fast as it was generated.")
        except Exception as error:  # Its reader raises it. The other runs must get their updates.
            self._error = error
            self.job.cancel()
        if self._backlog or self._error or self.job.finished:
            self._news.set()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """All that has arrived since the last time, until the job has finished."""
        while self._backlog or not self.job.finished or self._error:
            await self._news.wait()
            self._news.clear()
            if self._backlog:
                arrived, self._backlog = self._backlog, []
                yield arrived
            if self._error and not self._backlog:
                raise self._error

    async def finish(self) -> None:
        async for _ in self.deltas():
            pass

    def _absorb(self, update: Update) -> list[Delta]:
        tokens = self._choices[update.request].tokens
        before = len(tokens)
        deltas = self.job.absorb(update)
        if update.routes is not None:
            # The very first are the prompt's, and a stop string can leave the last ones unused.
            routes = update.routes[0 if before else 1 : len(tokens) - before]
            if len(routes):
                self.experts.add(routes, latest_token=tokens[-2])
        return deltas

    def _time(self, update: Update, now: float) -> None:
        self.first_update = self.first_update or now
        if update.tokens:
            if previous := self._last_updates.get(update.request):
                self._observe_gap(now - previous)
            self._last_updates[update.request] = now


class Courier:
    """Wakes the event loop once for all the updates of a step."""

    def __init__(self) -> None:
        self._updates: deque[tuple[Run, Update]] = deque()
        self._awaited = False

    def listener(self, run: Run) -> Callable[[Update], None]:
        loop = asyncio.get_running_loop()

        def post(update: Update) -> None:
            self._updates.append((run, update))
            if not self._awaited:
                self._awaited = True
                # The loop has closed if the server stopped before the engine did.
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(self._deliver)

        return post

    def _deliver(self) -> None:
        # Cleared first: an update that is posted from here on is either seen below, or wakes us.
        self._awaited = False
        now = time.monotonic()
        for _ in range(len(self._updates)):
            run, update = self._updates.popleft()
            run.receive(update, now)
