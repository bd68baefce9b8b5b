"""One request in any dialect: its choices, from submission to the end."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from shunter.chat import Prompt
from shunter.engine import Engine, Listener, ProgressListener, PromptProgress, Request, Update
from shunter.errors import OverloadedError, RequestError
from shunter.generation.choice import Choice, Delta
from shunter.generation.options import GenerationOptions
from shunter.plan import Array

MAX_SEQUENCES = 1024
"""Prompts times choices, in one call."""
MAX_LOGPROB_ENTRIES = 1 << 22
"""Bounds the memory of one answer."""
MAX_BACKLOG = 4096
"""Deltas that may wait for a slow reader before its request is given up."""


class Usage(NamedTuple):
    prompt_tokens: int
    """Each prompt counts once, however many choices it has."""
    completion_tokens: int
    cached_tokens: int


class Observer(NamedTuple):
    token_gap: Callable[[float], None]
    """Told the seconds between two steps of a choice."""
    routed: Callable[[Array, int], None]
    """Told the experts that some generated tokens took, `[token, layer, k]`, and the last token."""


class Generation:
    """It runs while it is `submitted`. A thread reads it by `run`, an event loop by `running`."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        choices: Sequence[Choice],
    ) -> None:
        self.prompts = prompts
        self.options = options
        self.choices = choices
        """The `n` choices of the first prompt, then those of the next."""
        self.submitted_at = 0.0
        self.first_update_at: float | None = None
        self._engine = engine
        self._unfinished = {choice.request: choice for choice in choices}
        self._backlog: list[Delta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @contextmanager
    def submitted(
        self, listener: Listener, on_progress: ProgressListener | None = None
    ) -> Iterator[None]:
        """Whatever is left of it at the end is cancelled."""
        self.submitted_at = time.monotonic()
        self._engine.submit(list(self._unfinished), listener, on_progress)
        try:
            yield
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Each unfinished choice gets one more update, which finishes it."""
        for request in self._unfinished:
            self._engine.cancel(request)

    def run(self) -> Iterator[Delta]:
        updates: SimpleQueue[Update] = SimpleQueue()
        with self.submitted(updates.put):
            while not self.finished:
                yield from self._absorb(updates.get())

    @contextmanager
    def running(self, observer: Observer, *, streamed: bool, with_progress: bool) -> Iterator[None]:
        """Updates are absorbed as they arrive, whatever the reader is doing.

        So a stop string always stops the work promptly, and a reply that is not streamed wakes its
        reader only once.
        """
        loop = asyncio.get_running_loop()

        def receive(update: Update) -> None:
            if self._error:
                return
            try:
                deltas = self._absorb(update, observer)
                self._backlog += deltas if streamed else ()
                if len(self._backlog) > MAX_BACKLOG:
                    raise OverloadedError("The stream was not read as fast as it was generated.")
            except Exception as error:  # Its reader raises it.
                self._error = error
                self.cancel()
            if self._backlog or self._error or self.finished:
                self._news.set()

        def note(request: Request, progress: PromptProgress) -> None:
            if choice := self._unfinished.get(request):
                # A slow reader gets only the newest, so that progress never fills the backlog.
                kept = [d for d in self._backlog if not (d.progress and d.choice == choice.index)]
                self._backlog = [*kept, Delta(choice.index, "", progress=progress)]
                self._news.set()

        def post(callback: Callable[..., None], *news: object) -> None:
            # The loop has closed if the server stopped before the engine did.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(callback, *news)

        with self.submitted(partial(post, receive), partial(post, note) if with_progress else None):
            yield

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """While it is `running`: all that has arrived since the last time, if it is streamed."""
        while self._backlog or not (self.finished or self._error):
            await self._news.wait()
            self._news.clear()
            if self._backlog or not self._error:
                arrived, self._backlog = self._backlog, []
                yield arrived
        if self._error:
            raise self._error

    def wake(self) -> None:
        """Makes `deltas` yield, even if nothing has arrived."""
        self._news.set()

    async def finish(self) -> None:
        async for _ in self.deltas():
            pass

    def usage(self) -> Usage:
        return Usage(
            sum(len(prompt.tokens) for prompt in self.prompts),
            sum(len(choice.tokens) for choice in self.choices),
            sum(choice.latest.cached_tokens for choice in self.choices[:: self.options.n]),
        )

    def _absorb(self, update: Update, observer: Observer | None = None) -> list[Delta]:
        """Raises `EngineError` if the sequence failed."""
        if not (choice := self._unfinished.get(update.request)):
            return []
        now, before = time.monotonic(), len(choice.tokens)
        self.first_update_at = self.first_update_at or now
        deltas = choice.absorb(update)
        if choice.finish:
            del self._unfinished[update.request]
            if not update.finish:
                self._engine.cancel(update.request)
        if observer and update.tokens:
            if choice.updated:
                observer.token_gap(now - choice.updated)
            choice.first_token_at = choice.first_token_at or now
            choice.updated = now
            if update.routes is not None:
                # The very first are the prompt's, and a stop string can leave the last unused.
                routes = update.routes[0 if before else 1 : len(choice.tokens) - before]
                if len(routes):
                    observer.routed(routes, choice.tokens[-2])
        return deltas


def run_together(
    generations: Iterable[Generation], sequences: int
) -> Generator[Generation, None, None]:
    """Yields each as it finishes, and starts the next while fewer than `sequences` are in hand."""
    updates: SimpleQueue[tuple[Generation, Update]] = SimpleQueue()
    running: dict[Generation, ExitStack] = {}

    def post(generation: Generation, update: Update) -> None:
        updates.put((generation, update))

    def drained_to(most: int) -> Iterator[Generation]:
        while running and sum(len(each.choices) for each in running) > most:
            generation, update = updates.get()
            generation._absorb(update)
            if generation.finished and generation in running:
                running.pop(generation).close()
                yield generation

    try:
        for generation in generations:
            yield from drained_to(sequences - len(generation.choices))
            running[generation] = held = ExitStack()
            held.enter_context(generation.submitted(partial(post, generation)))
        yield from drained_to(0)
    finally:
        for held in running.values():
            held.close()


def check_logprobs(generations: Iterable[Generation]) -> None:
    """Refuses those of one call if they could return too many log-probabilities together."""
    entries = sum(
        (prompt.max_tokens + each.options.echo * len(prompt.tokens))
        * each.options.n
        * (each.options.logprobs + 1)
        for each in generations
        if each.options.logprobs is not None
        for prompt in each.prompts
    )
    if entries > MAX_LOGPROB_ENTRIES:
        raise RequestError(
            f"An answer can hold at most {MAX_LOGPROB_ENTRIES} log-probabilities: "
            "lower max_tokens, n or logprobs",
            param="logprobs",
        )
