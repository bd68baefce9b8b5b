"""Downloads weights so that a later run carries on where this one stopped.

`huggingface_hub` discards a file that it has not finished. So large files are fetched here, into
the blobs of its cache, where it then finds them. A blob is named after its SHA-256.
"""

import fcntl
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from queue import SimpleQueue

import huggingface_hub
from huggingface_hub import constants, errors

from shunter.progress import in_units, showing_bytes

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 8
_PAUSES_SECONDS = (0, 1, 2, 4, 8)
"""Before each try after a failure. A try that brings some bytes starts the count again."""


@dataclass(frozen=True, slots=True)
class Blob:
    name: str
    """Of the file in its repository."""
    url: str
    path: Path
    size: int
    partial: Path
    """Has the file's first bytes, until it is whole."""

    @property
    def stored(self) -> int:
        for path in self.path, self.partial:
            with suppress(FileNotFoundError):
                return min(path.stat().st_size, self.size)
        return 0


def fetch(blobs: Iterable[Blob], finished: Callable[[Blob], None]) -> None:
    """`finished` is told of each as it ends, on the thread that fetched it."""
    wanted = list({blob.path: blob for blob in blobs if not blob.path.exists()}.values())
    stopped, places = threading.Event(), threading.Semaphore(_FILES_AT_ONCE)
    outcomes = SimpleQueue[Exception | None]()

    def stored() -> int:
        return sum(blob.stored for blob in wanted)

    def fetch_one(blob: Blob) -> None:
        try:
            with places:
                _fetch(blob, advance, stopped)
            if blob.path.exists():
                finished(blob)
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    total = sum(blob.size for blob in wanted)
    with showing_bytes("Downloading", total, stored) as advance:
        try:
            for blob in wanted:  # A pool would make Ctrl-C wait for a stalled read, or a hash.
                threading.Thread(target=fetch_one, args=[blob], daemon=True).start()
            for _ in wanted:
                if error := outcomes.get():
                    raise error
        except KeyboardInterrupt:
            log.info("The download stops at %s. The same command carries on", in_units(stored()))
            raise
        finally:
            stopped.set()


def _fetch(blob: Blob, advance: Callable[[], None], stopped: threading.Event) -> None:
    blob.path.parent.mkdir(parents=True, exist_ok=True)
    while not (stopped.is_set() or blob.path.exists()):
        with blob.partial.open("a+b", buffering=0) as file:
            if not _lock(file):  # Another process is fetching it.
                advance()
                stopped.wait(0.2)
            elif blob.path.exists():
                blob.partial.unlink(missing_ok=True)
            else:
                _fill(blob, file, advance, stopped)
                if not stopped.is_set():
                    _finish(blob, file)


def _fill(blob: Blob, file: FileIO, advance: Callable[[], None], stopped: threading.Event) -> None:
    failures = 0
    while (start := file.seek(0, os.SEEK_END)) < blob.size:
        if stopped.wait(_PAUSES_SECONDS[failures]):
            return
        try:
            _append(blob, file, advance, stopped)
        except Exception as error:  # Transport errors belong to whichever client the hub uses.
            failures = 0 if file.tell() > start else failures + 1
            if _is_final(error) or stopped.is_set() or failures == len(_PAUSES_SECONDS):
                raise
            log.warning("The download broke off, and is tried again: %s", error)


def _finish(blob: Blob, file: FileIO) -> None:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")
    if not _is_at(blob.partial, file):
        return
    if digest.hexdigest() != blob.path.name:
        blob.partial.unlink()
        raise ValueError("a file lacked the hub's SHA-256, and was discarded: try again")
    blob.partial.replace(blob.path)


def _is_at(path: Path, file: FileIO) -> bool:
    """`hf cache prune` may have removed it, and another process may have begun it again."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _append(
    blob: Blob, file: FileIO, advance: Callable[[], None], stopped: threading.Event
) -> None:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start := file.tell():
        headers["Range"] = f"bytes={start}-{blob.size - 1}"
    session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with session.stream("GET", blob.url, headers=headers, timeout=timeout) as response:
        huggingface_hub.hf_raise_for_status(response)
        if response.status_code != 206:  # A mirror that ignores ranges sends the whole file.
            file.seek(0)
            file.truncate()
        for chunk in response.iter_bytes():
            while chunk:
                chunk = chunk[file.write(chunk) :]
            advance()
            if stopped.is_set() or file.tell() > blob.size:
                return
    if file.tell() < blob.size:
        raise EOFError("the hub sent less of a file than it lists")


def _lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # A file system without locks. The digest shows it if two have written.
        pass
    return True


def _is_final(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status < 500 and status not in (408, 429)
    return isinstance(error, OSError)  # The disk's.
