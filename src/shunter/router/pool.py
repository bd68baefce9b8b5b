"""The live back ends of one model."""

import logging
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from shunter.router.backend import Backend
from shunter.router.index import PrefixIndex
from shunter.router.readers import LocalReader, Reader
from shunter.router.reading import Keyspace

_UNMEASURED_TOKEN_SECONDS = 1e-3
_REMEMBERED_BRANCHES = 1 << 14

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, model: str) -> None:
        self.model = model
        self.backends: list[Backend] = []
        """In order of URL."""
        self.index = PrefixIndex()
        self.reader: Reader | None = None
        """The best that any back end offers. One prompt is read once, for all of them."""
        self.turn = 0
        """The requests dispatched so far."""
        self._branches: OrderedDict[int, int] = OrderedDict()

    def add(self, backend: Backend) -> None:
        backend.intake = min((other.intake for other in self.backends), default=0)
        insort(self.backends, backend, key=lambda each: each.url)
        self._elect_reader()
        self._compare_fingerprints()

    def remove(self, backend: Backend) -> None:
        self.backends.remove(backend)
        backend.cache.close()
        self._elect_reader()
        self._compare_fingerprints()

    def candidates(self, admits: Callable[[Backend], bool] | None = None) -> list[Backend]:
        admitted = list(filter(admits, self.backends))
        return [backend for backend in admitted if not backend.doubt.is_set()] or admitted

    def typical_token_seconds(self) -> float:
        """Stands in for a back end that has not been timed yet."""
        measured = [backend.token_seconds for backend in self.backends if backend.token_seconds]
        return sum(measured) / len(measured) if measured else _UNMEASURED_TOKEN_SECONDS

    def branch(self, keys: Sequence[int], depth: int) -> int:
        """Notes that a prompt left all caches after `depth` blocks. How many did so before?

        Each turn of a chat leaves at a new place, however long the chat. Requests that share a
        system prompt all leave at its end. So the count tells a popular prefix from a long one.
        """
        if not depth:
            return 0
        earlier = self._branches.pop(keys[depth - 1], 0)
        self._branches[keys[depth - 1]] = earlier + 1
        if len(self._branches) > _REMEMBERED_BRANCHES:
            self._branches.popitem(last=False)
        return earlier

    def _compare_fingerprints(self) -> None:
        """Other makes of server give none, and are not judged."""
        ours = [backend for backend in self.backends if backend.fingerprint]
        if not ours:
            return
        counts = Counter(backend.fingerprint for backend in ours)
        usual = max(ours, key=lambda backend: counts[backend.fingerprint])
        for backend in ours:
            mismatched = backend.fingerprint != usual.fingerprint
            if mismatched and not backend.mismatched:
                log.error(
                    "Fingerprint mismatch under %r: %s has %s, and %s has %s. Their files, settings"
                    " or versions differ, so answers can differ and streams do not fail over",
                    self.model,
                    backend.url,
                    backend.fingerprint,
                    usual.url,
                    usual.fingerprint,
                )
            backend.mismatched = mismatched

    def _elect_reader(self) -> None:
        self.reader = max(
            (backend.reader for backend in self.backends if backend.reader),
            key=lambda reader: (
                isinstance(reader, LocalReader),
                reader.keyspace is Keyspace.SHUNTER,
            ),
            default=None,
        )
