"""A batch's output file. It only ever grows by whole answers, or is replaced in one step."""

import codecs
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shunter.batches import records
from shunter.batches.records import Extent, Record
from shunter.errors import ShunterError

_MAX_RECORD_BYTES = 1 << 30
"""Above the largest reply. It bounds what a file of another kind can cost."""


class Output:
    """Locked until it is closed. Nothing in it changes before the first `append`."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.resolve()
        self._end = 0
        """Of its last whole record."""
        self._opening: bytes | None = b""
        """What must precede the first new record. None once that has been written."""
        if path.exists() and not path.is_file():
            raise ShunterError(f"{path} must be a regular file, so that a run can resume from it")
        with self._failing("open"):
            self._file = self._path.open("a+b", buffering=0)
            if not self._lock():
                self.close()
                raise ShunterError(f"another run is writing to {path}")

    def close(self) -> None:
        self._file.close()

    def read(self) -> Iterator[tuple[int, Record, Extent]]:
        """Each record with its line's number. This must be finished before anything is written."""
        with self._failing("read"), self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_RECORD_BYTES), b""), 1):
                text = line.removeprefix(codecs.BOM_UTF8)
                if record := records.decode(text):
                    self._end, self._opening = file.tell(), b"" if text.endswith(b"\n") else b"\n"
                    yield number, record, Extent(self._end - len(text), len(text))
                elif text.strip() and not records.is_torn(text):
                    advice = "Remove that line, or name" if self._end else "Name"
                    raise ShunterError(
                        f"line {number} of {self.name} is not an answer that Shunter wrote, so the "
                        f"file is left as it is. {advice} another output"
                    )

    def append(self, record: bytes) -> Extent:
        with self._failing("write to"):
            if self._opening is not None:
                self._file.truncate(self._end)
                self._write(self._opening)
                self._opening = None
            self._write(record)
        return Extent(self._end - len(record), len(record))

    def rewrite(self, contents: Iterable[Extent | bytes]) -> None:
        """Replaces the file by these of its records and these new ones. Nothing can follow."""
        draft = self._path.with_name(f".{self._path.name}.sorting")
        try:
            with self._failing("write the sorted copy of"), _create_private(draft) as file:
                self._copy_access(draft)
                for item in contents:
                    if isinstance(item, Extent):
                        item = os.pread(self._file.fileno(), item.size, item.start).rstrip() + b"\n"
                    file.write(item)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(self._path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise

    def _copy_access(self, draft: Path) -> None:
        """Gives it this file's owner, group, mode and access list, as far as that is allowed."""
        own = os.fstat(self._file.fileno())
        for owner, group in (-1, own.st_gid), (own.st_uid, -1):
            with suppress(OSError):
                os.chown(draft, owner, group)
        with suppress(OSError):
            shutil.copystat(self._path, draft)

    def _lock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        # A run that has just ended may have replaced the file that was opened.
        return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _write(self, data: bytes) -> None:
        """All or nothing."""
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._end)
            raise
        self._end += len(data)

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShunterError(f"cannot {action} {self.name}: {error.strerror}") from None


def _create_private(path: Path) -> BinaryIO:
    """What a killed run left there is removed, and never written through."""
    path.unlink(missing_ok=True)
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
