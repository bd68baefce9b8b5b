"""How a dialect spells a generation: as one document, or as the events of a stream."""

import hashlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from typing_extensions import TypedDict

from shunter.backends.step import LoadedAdapter
from shunter.chat.markup import Fragment, Kind
from shunter.generation import Delta, Generation
from shunter.http.encoding import DONE
from shunter.validation import Json


class Served(NamedTuple):
    """What every reply of one model has in common."""

    name: str
    fingerprint: str
    final_usage: bool
    """See `Dialect.final_usage`."""

    def adapted(self, adapter: LoadedAdapter | None) -> "Served":
        """An adapter's fingerprint follows its content, and not its name."""
        if not adapter:
            return self
        digest = hashlib.sha256(self.fingerprint.encode() + adapter.digest).hexdigest()
        return self._replace(name=adapter.name, fingerprint=f"fp_{digest[:16]}")


class ProgressReport(TypedDict):
    """llama-server's `prompt_progress`, in tokens."""

    total: int
    cache: int
    processed: int
    time_ms: int


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


class Writer(ABC):
    """An event can hold what a later one changes, so each is encoded before the next is made."""

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = False
    """Each event's `type` is its name too."""
    stream_ending: ClassVar[bytes] = DONE

    def __init__(self, served: Served) -> None:
        self.served = served
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    @abstractmethod
    def document(self, generation: Generation) -> Json | list[Json]:
        """Of a generation that has finished without being streamed."""

    def opening(self, generation: Generation) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self, generation: Generation) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: Exception) -> Json: ...

    def keep_alive(self) -> Iterable[Json]:
        """For clients whose idle timers do not notice a comment."""
        return ()

    def empty_events(self, generation: Generation, choice: int) -> Iterable[Json]:
        """Ones that add nothing to the answer."""
        return self.keep_alive()

    def news(self, generation: Generation, deltas: Sequence[Delta]) -> Iterator[Json]:
        """The events of any progress, and then those of the answer."""
        for delta in deltas:
            if read := delta.progress:
                report = ProgressReport(
                    total=read.total,
                    cache=read.cached,
                    processed=read.processed,
                    time_ms=round(read.seconds * 1000),
                )
                for event in self.empty_events(generation, delta.choice):
                    yield event | {"prompt_progress": report}
        yield from self.events(generation, [delta for delta in deltas if not delta.progress])


class BlockWriter(Writer):
    """Writes a reply as blocks that open, grow and close.

    A reply that is not streamed is written so too, and only the finished document is sent, so the
    two cannot differ.
    """

    names_events = True
    stream_ending = b""

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._kind: Kind | None = None
        self._pieces: list[str] = []

    def document(self, generation: Generation) -> Json:
        for _ in (*self._write(generation.choices[0].fragments), *self.closing(generation)):
            pass
        return self.so_far(generation)

    def events(self, generation: Generation, deltas: Sequence[Delta]) -> Iterable[Json]:
        return self._write(Fragment(delta.kind, delta.text) for delta in deltas if delta.text)

    def closing(self, generation: Generation) -> Iterator[Json]:
        return self._turn_to(None, complete=not generation.choices[0].was_cut)

    @abstractmethod
    def so_far(self, generation: Generation) -> Json:
        """The document, with the blocks that have been written."""

    @abstractmethod
    def open(self, kind: Kind, name: str) -> Iterable[Json]:
        """`name` is the tool's, if the block is a call."""

    @abstractmethod
    def grow(self, kind: Kind, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close(self, kind: Kind, text: str, *, complete: bool) -> Iterable[Json]: ...

    def _write(self, fragments: Iterable[Fragment]) -> Iterator[Json]:
        for kind, text in fragments:
            if kind is Kind.CALL:
                yield from self._turn_to(kind)
                yield from self.open(kind, text)
                continue
            if kind is Kind.ARGUMENTS:
                kind = Kind.CALL
            elif kind is not self._kind:
                yield from self._turn_to(kind)
                yield from self.open(kind, "")
            self._pieces.append(text)
            yield from self.grow(kind, text)

    def _turn_to(self, kind: Kind | None, *, complete: bool = True) -> Iterator[Json]:
        if self._kind:
            yield from self.close(self._kind, "".join(self._pieces), complete=complete)
        self._kind, self._pieces = kind, []


def dropped_characters(generation: Generation) -> Json:
    """Nothing for a vocabulary that can spell any text."""
    counts = [p.dropped_characters for p in generation.prompts if p.dropped_characters is not None]
    return {"dropped_characters": sum(counts)} if counts else {}
