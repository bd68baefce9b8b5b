"""The processor time that one request may spend on its grammars."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shunter.errors import RequestError

MAX_GRAMMAR_SECONDS = 3
_SECONDS_FOR_EACH = 0.005
"""On top, so that every request of a full batch can have a schema of its own."""


class Allowance:
    """One thread spends it, and any other may abandon it."""

    def __init__(self) -> None:
        self.abandoned = False
        self._seconds: float = MAX_GRAMMAR_SECONDS
        self._since = 0.0

    @contextmanager
    def spending(self) -> Iterator[None]:
        """The thread's own time counts, while it works on one grammar."""
        self._seconds += _SECONDS_FOR_EACH
        self._since = time.thread_time()
        try:
            yield
        finally:
            self.charge(time.thread_time() - self._since)

    def charge(self, seconds: float) -> None:
        self._seconds -= seconds

    def check(self) -> float:
        """The seconds that are left, or `RequestError` if the work has to stop."""
        if self.abandoned:
            raise RequestError("Nobody is waiting for this grammar any more")
        left = self._seconds - (time.thread_time() - self._since)
        if left <= 0:
            raise too_costly()
        return left


request_allowance: ContextVar[Allowance] = ContextVar("request_allowance")
"""Where it is not set, each grammar gets one of its own."""


def too_costly() -> RequestError:
    return RequestError(
        f"The schemas, patterns and tools take over {MAX_GRAMMAR_SECONDS} seconds or too much "
        "memory to compile into a grammar. Make them fewer or simpler"
    )
