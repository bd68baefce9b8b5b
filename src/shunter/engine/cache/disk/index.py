"""How large a folder's entries are, and when each was last used.

The files are the truth. No lookup asks the index, and it can be made anew from the files, so it is
written without a journal on disk and without waiting for the disk.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

LOCK_SECONDS = 30

_SCHEMA = (
    "CREATE TABLE entries (name BLOB PRIMARY KEY, size INT, used INT) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON entries"
    " BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON entries"
    " BEGIN UPDATE total SET size = size - old.size; END",
)


class Index:
    """One transaction. Names are in hexadecimal, and times in nanoseconds."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self.is_new = not self._execute("SELECT 1 FROM sqlite_master").fetchall()
        if self.is_new:
            for statement in _SCHEMA:
                self._execute(statement)

    @property
    def total(self) -> int:
        return int(self._execute("SELECT total(size) FROM total").fetchone()[0])

    def add(self, name: str, size: int, used: int) -> None:
        self._execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", (_id(name), size, used))
        self.touch(name, used)

    def touch(self, name: str, used: int) -> None:
        self._execute(
            "UPDATE entries SET used = ? WHERE name = ? AND used < ?", (used, _id(name), used)
        )

    def take_oldest(self, size: int, before: int) -> list[str]:
        """Removes entries last used `before` then, until they come to `size` or there are none."""
        names = []
        # Whatever damage does to a name, its hexadecimal form cannot lead out of the folder.
        query = (
            "SELECT lower(hex(name)), CAST(size AS INT) FROM entries WHERE used < ? ORDER BY used"
        )
        with closing(self._execute(query, (before,))) as rows:
            while size > 0 and (row := rows.fetchone()):
                names.append(row[0])
                size -= row[1] or 0
        self._remove(names)
        return names

    def reconcile(self, files: Mapping[str, tuple[int, int]]) -> None:
        """Makes it list these names, each with its size and, if it is new, its time."""
        if self._execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index is damaged")
        known = dict(self._execute("SELECT lower(hex(name)), size FROM entries"))
        same = {name for name, (size, _) in files.items() if known.get(name) == size}
        self._remove(known.keys() - same)
        for name in files.keys() - same:
            self.add(name, *files[name])
        self._execute("UPDATE total SET size = (SELECT total(size) FROM entries)")
        # Entries from a machine whose clock is ahead would never make way.
        self._execute("UPDATE entries SET used = ? WHERE used > ?", (time.time_ns(),) * 2)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._execute("DELETE FROM entries WHERE name = ?", (_id(name),))


@contextmanager
def locked_index(path: Path) -> Iterator[Index]:
    """Other processes wait meanwhile. It is opened each time, as somebody may have replaced it."""
    with suppress(FileExistsError):  # Closing a file that exists would drop this process's locks.
        path.touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(path, LOCK_SECONDS, isolation_level=None)) as connection:
        connection.executescript(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; BEGIN IMMEDIATE"
        )
        yield Index(connection)
        connection.commit()


def _id(name: str) -> bytes:
    return bytes.fromhex(name)
