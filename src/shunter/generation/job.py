"""One request in any dialect: its choices, from submission to the end."""

from collections.abc import Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from shunter.chat import Prompt
from shunter.engine import Engine, Listener, Update
from shunter.errors import RequestError
from shunter.generation.choice import Choice, Delta
from shunter.generation.options import GenerationOptions

MAX_SEQUENCES = 1024
"""Prompts times choices, in one call."""
MAX_LOGPROB_ENTRIES = 1 << 22
"""Bounds the memory of one answer."""


class Usage(NamedTuple):
    prompt_tokens: int
    """Each prompt counts once, however many choices it has."""
    completion_tokens: int
    cached_tokens: int


class Job:
    """Its owner hands the engine's updates to `absorb`, on a thread of its own choosing."""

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
        self._engine = engine
        self._unfinished = {choice.request: choice for choice in choices}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def submit(self, listener: Listener) -> None:
        self._engine.submit(list(self._unfinished), listener)

    def run(self) -> Iterator[Delta]:
        """Submits it and absorbs its updates on this thread. Closing the iterator cancels it."""
        updates: SimpleQueue[Update] = SimpleQueue()
        self.submit(updates.put)
        try:
            while not self.finished:
                yield from self.absorb(updates.get())
        finally:
            self.cancel()

    def absorb(self, update: Update) -> list[Delta]:
        """Raises `EngineError` if the sequence failed."""
        choice = self._unfinished.get(update.request)
        if choice is None:
            return []
        deltas = choice.absorb(update)
        if choice.finish:
            del self._unfinished[update.request]
            if not update.finish:
                self._engine.cancel(update.request)
        return deltas

    def cancel(self) -> None:
        """Each unfinished choice gets one more update, which finishes it."""
        for request in self._unfinished:
            self._engine.cancel(request)

    def usage(self) -> Usage:
        return Usage(
            sum(len(prompt.tokens) for prompt in self.prompts),
            sum(len(choice.tokens) for choice in self.choices),
            sum(choice.latest.cached_tokens for choice in self.choices[:: self.options.n]),
        )


def check_logprobs(jobs: Iterable[Job]) -> None:
    """Refuses the jobs of one call if they could return too many log-probabilities together."""
    entries = sum(
        (prompt.max_tokens + job.options.echo * len(prompt.tokens))
        * job.options.n
        * (job.options.logprobs + 1)
        for job in jobs
        if job.options.logprobs is not None
        for prompt in job.prompts
    )
    if entries > MAX_LOGPROB_ENTRIES:
        raise RequestError(
            f"An answer can hold at most {MAX_LOGPROB_ENTRIES} log-probabilities: "
            "lower max_tokens, n or logprobs",
            param="logprobs",
        )
