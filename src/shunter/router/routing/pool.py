"""The live back ends of one model."""

import logging
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from statistics import mode

from shunter.router.routing.backend import Backend
from shunter.router.routing.hashers import LocalHasher, PromptHasher
from shunter.router.routing.index import PrefixIndex
from shunter.router.routing.prompts import Keyspace

_UNMEASURED_TOKEN_SECONDS = 1e-3
_REMEMBERED_BRANCHES = 1 << 14
_MISMATCH = (
    "Fingerprint mismatch under %r: %s has %s, where the commonest is %s. Their files, settings or "
    "versions differ, so answers can differ and streams do not fail over"
)

log = logging.getLogger(__name__)


class BackendPool:
    def __init__(self, model: str) -> None:
        self.model = model
        self.is_adapter = False
        """Its engines then take a request that names no model for one to the adapter's parent."""
        self.backends: list[Backend] = []
        """In order of URL."""
        self.index = PrefixIndex()
        self.hasher: PromptHasher | None = None
        """The best that any back end offers. A prompt is hashed once, for all of them."""
        self.turn = 0
        """The requests dispatched so far."""
        self._branches: OrderedDict[int, int] = OrderedDict()

    def add(self, backend: Backend) -> None:
        backend.assigned_tokens = min((other.assigned_tokens for other in self.backends), default=0)
        insort(self.backends, backend, key=lambda each: each.url)
        self._members_changed()

    def remove(self, backend: Backend) -> None:
        self.backends.remove(backend)
        backend.cache.close()
        self._members_changed()

    def candidates(self, admits: Callable[[Backend], bool] | None = None) -> list[Backend]:
        admitted = list(filter(admits, self.backends))
        return [backend for backend in admitted if not backend.suspect.is_set()] or admitted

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

    def _members_changed(self) -> None:
        self.hasher = max(
            (backend.hasher for backend in self.backends if backend.hasher),
            key=lambda each: (isinstance(each, LocalHasher), each.keyspace is Keyspace.SHUNTER),
            default=None,
        )
        # Other makes of server give no fingerprint, and are not judged.
        ours = [backend for backend in self.backends if backend.fingerprint]
        usual = mode([backend.fingerprint for backend in ours] or [None])
        for backend in ours:
            if backend.fingerprint != usual and not backend.mismatched:
                log.error(_MISMATCH, self.model, backend.url, backend.fingerprint, usual)
            backend.mismatched = backend.fingerprint != usual
