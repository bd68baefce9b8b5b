"""One model's entries in a folder: their names, and the threads that read and write them."""

import hashlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from shunter.backends.base import Program
from shunter.engine.cache.disk.folder import Folder, Write
from shunter.plan import Plan, StateKind

log = logging.getLogger(__name__)

FORMAT = 1
"""Part of every name. Raise it if a name, a key or a file comes to mean something else."""
STRETCHING = 10_000
"""Rounds of PBKDF2 for each scope, some 5 ms. Whoever guesses at an API key pays them as well."""
SPARE_BYTES = 128 << 20
"""Of buffers that wait to be used again. Filling fresh memory takes five times as long."""


class Entry(NamedTuple):
    scope: bytes
    kind: StateKind
    key: bytes


class Store:
    """Only the engine's thread calls it, and no call waits for the disk."""

    def __init__(self, folder: Folder, identity: str, plan: Plan, program: Program) -> None:
        """`identity` stands for all that decides a state's bits."""
        kinds = {StateKind.FULL, *(op.state for op in plan.mixers)}
        self.sizes = {kind: len(program.read_state(kind, 0)) for kind in StateKind if kind in kinds}
        """They tell layouts apart: a drafting layer keeps its own keys in the model's blocks."""
        self._spare = deque[memoryview](maxlen=SPARE_BYTES // max(self.sizes[StateKind.FULL], 1))
        self.written_bytes = self.failures = 0
        self._folder = folder
        salt = repr((FORMAT, identity, [(kind.name, size) for kind, size in self.sizes.items()]))
        stretch = partial(hashlib.pbkdf2_hmac, "sha256", salt=salt.encode(), iterations=STRETCHING)
        self._secret = lru_cache(4096)(stretch)
        self._failing = False
        self._readers = ThreadPoolExecutor(2, "shunter-disk-reader")
        # An executor would take no work at the interpreter's exit, when the last entries arrive.
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._work, name="shunter-disk-writer", daemon=True)
        self._writer.start()
        self.write([])  # This brings the folder within its bound.

    def find(self, scope: bytes, keys: Sequence[bytes]) -> Future[set[tuple[StateKind, int]]]:
        """The kinds and positions of the entries along the longest stored run of `keys`."""

        def find() -> set[tuple[StateKind, int]]:
            found = set()
            for index, key in enumerate(keys):
                for kind in self.sizes:
                    if self._name(Entry(scope, kind, key)) in self._folder:
                        found.add((kind, index))
                    elif kind is StateKind.FULL:
                        return found
            return found

        return self._readers.submit(find)

    def buffer(self, kind: StateKind) -> memoryview:
        if kind is StateKind.FULL and self._spare:
            return self._spare.pop()
        return np.empty(self.sizes[kind], np.uint8).data

    def give_back(self, kind: StateKind, state: memoryview) -> None:
        """From any thread. Only full blocks come in such numbers that it matters."""
        if kind is StateKind.FULL:
            self._spare.append(state)

    def read(self, entry: Entry) -> Future[memoryview | None]:
        state = self.buffer(entry.kind)
        return self._readers.submit(
            lambda: state if self._folder.read(self._name(entry), state) else None
        )

    def write(self, entries: Sequence[tuple[Entry, int, memoryview | None]]) -> Future[None]:
        """Each is as in a `Write`. A failure is logged and counted, and loses only entries."""

        def write() -> None:
            try:
                writes = [Write(self._name(entry), used, state) for entry, used, state in entries]
                written = self._folder.write(writes)
            except Exception as error:  # No answer depends on it.
                if not self._failing:
                    log.warning("Cannot write the prefix cache to %s: %s", self._folder.path, error)
                self._failing = True
                self.failures += 1
            else:
                self._failing &= not written
                self.written_bytes += written
            for entry, _, state in entries:
                if state is not None:
                    self.give_back(entry.kind, state)

        return self._submit(write)

    def clear(self) -> Future[None]:
        return self._submit(self._folder.clear)

    def close(self) -> None:
        """Finishes the writes."""
        self._readers.shutdown(cancel_futures=True)
        self._jobs.put(None)
        self._writer.join()

    def _name(self, entry: Entry) -> str:
        named = entry.kind.name.encode() + entry.key
        return hashlib.blake2b(named, key=self._secret(entry.scope), digest_size=16).hexdigest()

    def _submit(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((future, job))
        return future

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except OSError as error:
                    future.set_exception(error)
            del job  # It holds the states.
