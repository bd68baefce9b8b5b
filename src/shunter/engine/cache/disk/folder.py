"""Checksummed files within a bound, which several processes can share.

Any thread can look and read, and takes no lock. One thread of each process writes.
"""

import logging
import os
import re
import shutil
import sqlite3
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shunter.engine.cache.disk.index import Index, locked_index
from shunter.errors import LoadError

log = logging.getLogger(__name__)

NAME = "shunter-prefixes"
"""Of the folder within `--cache-dir`. Nothing outside it is touched."""
FREE_BYTES = 1 << 30
"""What is left free of the disk, unless that is more than a tenth of it."""

_INDEX = "index-1.sqlite"
_UNFINISHED = "unfinished.state"
"""Only the holder of the index's lock writes, so killed writers leave one such file at most."""
_ENTRY = re.compile(r"[0-9a-f]{32}\.state")
_CHECKSUM_BYTES = 4
_DISK_BLOCK = 4096
_NOT_DAMAGE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class Write(NamedTuple):
    name: str
    used: int
    """In nanoseconds. The least recently used entries make way for others."""
    state: memoryview | None
    """None only notes the use."""


class Folder:
    def __init__(self, parent: str, most_bytes: int) -> None:
        self.path = Path(os.path.expanduser(parent)).absolute() / NAME  # noqa: PTH111 (never raises)
        self.most_bytes = most_bytes
        self._reconciled = False
        try:
            self._make_private()
        except OSError as error:
            raise LoadError(f"--cache-dir: cannot use {self.path}: {error.strerror}") from None

    def __contains__(self, name: str) -> bool:
        return os.access(self._file(name), os.R_OK)

    def read(self, name: str, state: memoryview) -> bool:
        """Fills `state`. False unless the entry is whole, and was written under this name."""
        file = self._file(name)
        with suppress(OSError):
            with file.open("rb") as opened:
                opened.readinto(state)
                rest = opened.read(_CHECKSUM_BYTES + 1)
            if rest == _checksum(name, state):
                return True
            log.warning("%s is damaged, so its part of the prompt is read again", file)
            file.unlink()
        return False

    def write(self, writes: Sequence[Write]) -> int:
        """Returns the bytes written. Raises `OSError` or `sqlite3.Error`, and can be used again."""
        try:
            return self._write(writes)
        except sqlite3.Error as error:
            self._reconciled = False
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise
            log.warning("The index of %s is made anew: %s", self.path, error)
            (self.path / _INDEX).unlink(missing_ok=True)
            return self._write(writes)

    def clear(self) -> None:
        """Removes every model's entries, in every format."""
        self._reconciled = False
        for file in *self._entries(), self.path / _UNFINISHED:
            file.unlink(missing_ok=True)

    def _write(self, writes: Sequence[Write]) -> int:
        self._make_private()  # Deleting the folder is a fair way to empty it.
        written, failure = 0, None
        with locked_index(self.path / _INDEX) as index:
            if index.is_new or not self._reconciled:
                index.reconcile(dict(self._survey()))
                self._make_room(index, 0, time.time_ns())
                self._reconciled = True
            for name, used, _ in writes:  # First, so that these do not make way for the others.
                index.touch(name, used)
            try:
                for name, used, state in writes:
                    if state is not None:
                        written += self._add(index, name, used, state)
            except OSError as error:  # The index must still learn of the files before this one.
                failure = error
        if failure:
            raise failure
        return written

    def _add(self, index: Index, name: str, used: int, state: memoryview) -> int:
        size = _on_disk(len(state) + _CHECKSUM_BYTES)
        if size > self.most_bytes or not self._make_room(index, size, used):
            return 0
        # Nothing waits for the disk: what a loss of power leaves incomplete fails its checksum.
        unfinished = self.path / _UNFINISHED
        try:
            with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines((state, _checksum(name, state)))
            unfinished.replace(self._file(name))
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
        index.add(name, size, used)
        return len(state)

    def _make_room(self, index: Index, size: int, used: int) -> bool:
        """For an entry, at the expense of none that was used later than it."""
        disk = shutil.disk_usage(self.path)
        spare = disk.free - min(FREE_BYTES, disk.total // 10)
        most = min(self.most_bytes, index.total + spare) - size
        for name in index.take_oldest(index.total - most, used):
            self._file(name).unlink(missing_ok=True)
        return index.total <= most

    def _make_private(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(0, "it is a link, or belongs to another user")
        if status.st_mode & 0o077:  # A copy often has the usual permissions.
            self.path.chmod(0o700)

    def _survey(self) -> Iterator[tuple[str, tuple[int, int]]]:
        for file in self._entries():
            with suppress(FileNotFoundError):
                status = file.stat()
                yield file.stem, (_on_disk(status.st_size), status.st_mtime_ns)

    def _entries(self) -> list[Path]:
        return [file for file in self.path.glob("*.state") if _ENTRY.fullmatch(file.name)]

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.state"


def _checksum(name: str, state: memoryview) -> bytes:
    return zlib.crc32(state, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK
