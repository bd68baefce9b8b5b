"""The header of a file that is still on the hub."""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from shunter.checkpoints.digests import cache_folder
from shunter.checkpoints.hub import BRIEF_SECONDS, Snapshot
from shunter.errors import LoadError

_FIRST_RANGE_BYTES = 256 << 10


class RemoteFile:
    """Past the first range, it fetches at most twice what has been sliced from the file's start."""

    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        self._repository = snapshot.repository
        self._url = huggingface_hub.hf_hub_url(
            snapshot.repository.name, snapshot.name_of(path), revision=snapshot.folder.name
        )
        self._start = b""
        self._size = 0

    def __len__(self) -> int:
        if not self._start:
            self._extend(_FIRST_RANGE_BYTES)
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        if min(span.stop, len(self)) > len(self._start):
            self._extend(max(span.stop, 2 * len(self._start)))
        return self._start[span]

    def _extend(self, stop: int) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        wanted = {"Range": f"bytes={len(self._start)}-{stop - 1}", "Accept-Encoding": "identity"}
        session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers = build_hf_headers() | wanted
        with (
            self._repository.explained(),
            session.stream("GET", self._url, headers=headers, timeout=timeout) as response,
        ):
            huggingface_hub.hf_raise_for_status(response)
            if response.status_code == 206:
                start, size = bytearray(self._start), response.headers["Content-Range"]
            else:  # A mirror that ignores ranges sends the whole file, which is cut off.
                start, size = bytearray(), response.headers["Content-Length"]
            self._size = int(size.rpartition("/")[2])
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) > stop:
                    break
            if len(start) < min(stop, self._size):
                raise LoadError("the hub sent less of a file than was asked for")
        self._start = bytes(start)


class KeptFile(RemoteFile):
    """For a file that a model can start without: what is fetched is kept for later starts.

    The entry is the file's size in 8 bytes, and then its start. It never goes stale, because it is
    named after a path within a commit.
    """

    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        super().__init__(snapshot, path)
        self._entry = cache_folder() / "headers" / hashlib.sha256(bytes(path)).hexdigest()
        with suppress(OSError):
            kept = self._entry.read_bytes()
            self._size, self._start = int.from_bytes(kept[:8]), kept[8:]

    def _extend(self, stop: int) -> None:
        self._repository.ask(BRIEF_SECONDS)
        super()._extend(stop)
        with suppress(OSError):
            self._entry.parent.mkdir(parents=True, exist_ok=True)
            draft = self._entry.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_bytes(self._size.to_bytes(8) + self._start)
            draft.replace(self._entry)
