"""A run's requests and what became of them, in a temporary database, so that memory stays flat."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from shunter.batches.inputs import CustomId, Fault, Request
from shunter.batches.records import Extent
from shunter.errors import ShunterError

_SCHEMA = """
    PRAGMA temp_store = FILE;
    PRAGMA journal_mode = OFF;
    CREATE TABLE requests (
        line INTEGER PRIMARY KEY, custom_id UNIQUE, digest, model, url, prefix, body
    );
    CREATE TABLE outcomes (line INTEGER PRIMARY KEY, start, size, failure);
"""


class Index:
    """Lines are numbered as in the input. An answer lies in the output, and a failure lies here."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.executescript(_SCHEMA)
        self._execute = connection.execute

    def add(self, item: Request | Fault) -> bool:
        """False if its `custom_id` is taken. A fault holds its id as a request for nothing."""
        row = dict.fromkeys(Request._fields, "") | item._asdict()
        row["custom_id"] = msgspec.json.encode(item.custom_id)
        values = ":line, :custom_id, :digest, :model, :url, :prefix, :body"
        return bool(
            self._execute(f"INSERT OR IGNORE INTO requests VALUES ({values})", row).rowcount
        )

    def find(self, custom_id: CustomId | None) -> Request | None:
        return self._request("custom_id", msgspec.json.encode(custom_id))

    def pending(self) -> Iterator[Request]:
        """Those with no outcome, so ordered that they share prefixes."""
        unsettled = "SELECT line FROM requests WHERE line NOT IN (SELECT line FROM outcomes)"
        for (line,) in self._execute(f"{unsettled} ORDER BY prefix, line"):
            if request := self._request("line", line):
                yield request

    def settle(self, line: int, outcome: Extent | bytes) -> bool:
        """False if the line has an outcome already."""
        row = (line, *outcome, None) if isinstance(outcome, Extent) else (line, None, None, outcome)
        return bool(self._execute("INSERT OR IGNORE INTO outcomes VALUES (?,?,?,?)", row).rowcount)

    def outcomes(self) -> Iterator[Extent | bytes]:
        query = "SELECT start, size, failure FROM outcomes ORDER BY line"
        return (failure or Extent(start, size) for start, size, failure in self._execute(query))

    def _request(self, column: str, value: object) -> Request | None:
        query = f"SELECT {', '.join(Request._fields)} FROM requests WHERE {column} = ?"
        for line, custom_id, *rest in self._execute(query, [value]).fetchall():
            return Request(line, msgspec.json.decode(custom_id), *rest)
        return None


@contextmanager
def open_index() -> Iterator[Index]:
    """SQLite unlinks the file as it opens it, so not even a crash leaves anything behind."""
    try:
        with closing(sqlite3.connect("")) as connection:
            yield Index(connection)
    except sqlite3.OperationalError as error:
        raise ShunterError(
            f"cannot keep a temporary copy of the input: {error}. TMPDIR sets its folder"
        ) from None
