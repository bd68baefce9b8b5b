"""An input and its output, and what is left to do between them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from shunter.batches import records
from shunter.batches.index import Index, open_index
from shunter.batches.inputs import Fault, Request, read_requests
from shunter.batches.output import Output
from shunter.batches.records import Extent, Record, Response
from shunter.errors import ShunterError
from shunter.progress import showing

log = logging.getLogger(__name__)

_LOGGED_FAILURES = 10


@dataclass(slots=True)
class Tally:
    """Counts lines of the input."""

    lines: int = 0
    resumed: int = 0
    """Earlier runs answered them."""
    answered: int = 0
    """In any run. So are the `shortened`, of which not everything reached the model."""
    shortened: int = 0
    failed: int = 0


class Batch:
    """An answer is appended at once, and is final.

    A failure is written only by `finish`, and the next run drops it and tries its line again. So a
    stopped run leaves nothing that a later one would repeat.
    """

    def __init__(self, index: Index, output: Output) -> None:
        self.tally = Tally()
        self._index = index
        self._output = output
        self._earlier: set[tuple[str, str | None]] = set()
        """The models that the answers of earlier runs name, with their fingerprints."""

    def read(self, items: Iterable[Request | Fault]) -> None:
        """Takes in the input, and then the answers that the output has to it."""
        with showing("Lines read") as advance:
            for item in items:
                self._add(item)
                advance()
            for number, record, extent in self._output.read():
                if not record.error:
                    self._resume(number, record, extent)
                advance()

    def check_model(self, fingerprint_of: Callable[[str], str]) -> None:
        """`fingerprint_of` is given the `model` that a request names."""
        if any(fingerprint_of(model) != fingerprint for model, fingerprint in self._earlier):
            raise ShunterError(
                f"{self._output.name} has answers from another model or other settings, as its "
                "system_fingerprint shows. Resume it as it was begun, or name another output"
            )

    def pending(self) -> Iterator[Request]:
        return self._index.pending()

    def settle(self, request: Request, response: Response, fingerprint: str) -> None:
        if response.status_code != 200:
            self._fail(records.fault_in(request, response), response)
            return
        record = records.success(request, response, fingerprint)
        self._index.settle(request.line, self._output.append(record.encode()))
        self._count(record)

    def finish(self) -> None:
        """Gives the output one line for each of the input's, in the same order."""
        self._output.rewrite(self._index.outcomes())

    def _add(self, item: Request | Fault) -> None:
        self.tally.lines += 1
        if item.custom_id is not None and not self._index.add(item):
            # Under its id, the error could be taken for the answer of the line that came first.
            message = f"An earlier line has the custom_id {item.custom_id!r:.100}"
            self._fail(Fault(item.line, None, "duplicate_custom_id", message))
        elif isinstance(item, Fault):
            self._fail(item)

    def _resume(self, number: int, record: Record, extent: Extent) -> None:
        request = self._index.find(record.custom_id)
        if not request:
            problem = "which the input no longer has"
        elif record.id != records.ID_PREFIX + request.digest:
            problem = f"whose request in line {request.line} of the input has changed since"
        elif not self._index.settle(request.line, extent):
            problem = "as an earlier line does"
        else:
            self._earlier.add((request.model, record.system_fingerprint))
            self.tally.resumed += 1
            self._count(record)
            return
        raise ShunterError(
            f"line {number} of {self._output.name} answers {record.custom_id!r:.100}, {problem}. "
            "Remove that line, or name another output"
        )

    def _count(self, record: Record) -> None:
        self.tally.answered += 1
        self.tally.shortened += bool(record.response and record.response.shortened)

    def _fail(self, fault: Fault, response: Response | None = None) -> None:
        self._index.settle(fault.line, records.failure(fault, response).encode())
        self.tally.failed += 1
        if self.tally.failed <= _LOGGED_FAILURES:
            log.warning("Line %d: %.300s", fault.line, fault.message)


@contextmanager
def open_batch(source: Path, target: Path) -> Iterator[Batch]:
    """Raises `ShunterError` unless the output is empty or answers this input. It needs no model."""
    items = read_requests(source)
    first = next(items)  # A wrong input is refused before the output is created.
    if target.exists() and source.samefile(target):
        raise ShunterError(f"{target} is the input. Name another output")
    with closing(Output(target)) as output, open_index() as index:
        batch = Batch(index, output)
        batch.read(chain([first], items))
        yield batch
