"""Digests of every byte of a model's files, remembered so that a restart reads none of them.

docs/determinism.md gives the digest's definition and the stored format.
"""

from __future__ import annotations

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shunter import environment
from shunter.checkpoints.documents import reading
from shunter.errors import LoadError
from shunter.progress import in_units

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
"""It names the entries' folder. Raise it with any change to an entry or to what a digest means."""

CHUNK_BYTES = 16 << 20
"""Chunks are hashed apart, so that one large file can occupy every core."""

_READ_BYTES = 1 << 20
_REMEMBERED_BYTES = 1 << 20
"""A smaller file is hashed as quickly as its entry would be checked."""
_ANNOUNCED_BYTES = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_SECOND = 10**9


class Identity(NamedTuple):
    """No program can write to a file and put `changed` back."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(path: Path) -> Identity:
        with reading(path):
            stat = path.stat()
        return Identity(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def tick(self) -> float:
        """Seconds within which a second write might get the same timestamps."""
        return 0.03 if self.changed % _SECOND else 2.0


@contextmanager
def unchanged(paths: Iterable[Path]) -> Iterator[dict[Path, Identity]]:
    """Refuses what was read inside the block, if any of the files was written meanwhile."""
    identities = {path: Identity.of(path) for path in paths}
    yield identities
    for path, identity in identities.items():
        if Identity.of(path) != identity:
            raise LoadError(f"{path} changed while it was being read: start again once it is whole")


def file_digests(paths: Sequence[Path]) -> list[str]:
    with unchanged(paths) as identities:
        entries = {
            path: _Entry(path, identity)
            for path, identity in identities.items()
            if identity.size >= _REMEMBERED_BYTES
        }
        known = {path: digest for path, entry in entries.items() if (digest := entry.read())}
        fresh = entries.keys() - known.keys()
        # Once the tick that stamped a file is over, any further write changes its identity.
        # Waiting it out needs no trust in the clock of a file server.
        time.sleep(max((identities[path].tick for path in fresh), default=0))
        known |= _hash({path: each.size for path, each in identities.items() if path not in known})
    try:
        for path in fresh:
            entries[path].write(known[path])
    except OSError as error:
        log.warning(
            "The weights will be hashed again at each start: cannot write to %s (%s). "
            "XDG_CACHE_HOME chooses another place",
            _folder(),
            error.strerror,
        )
    return [known[path] for path in paths]


def _hash(sizes: dict[Path, int]) -> dict[Path, str]:
    if (total := sum(sizes.values())) >= _ANNOUNCED_BYTES:
        log.info("Hashing %s for the fingerprint. Later starts skip this", in_units(total))
    chunks = [(path, at) for path, size in sizes.items() for at in range(0, size, CHUNK_BYTES)]
    digests = {path: hashlib.sha256() for path in sizes}
    with ThreadPoolExecutor(thread_name_prefix="digest") as pool:
        results = pool.map(lambda chunk: _hash_chunk(*chunk), chunks)
        for (path, _), result in zip(chunks, results, strict=True):
            digests[path].update(result)
    return {path: digest.hexdigest() for path, digest in digests.items()}


def _hash_chunk(path: Path, start: int) -> bytes:
    return _hash_spans(path, range(start, start + CHUNK_BYTES, _READ_BYTES), _READ_BYTES)


def _hash_spans(path: Path, starts: Iterable[int], length: int) -> bytes:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(length))
    return digest.digest()


class _Entry:
    """A digest and its seal. The seal fits only that digest, of a file with that identity."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self._place = _folder() / hashlib.sha256(bytes(path.resolve())).hexdigest()
        # Read-only images give all their files one timestamp, and fine-tunes have one size.
        starts = (index * identity.size // _SAMPLES for index in range(_SAMPLES))
        sample = _hash_spans(path, starts, _SAMPLE_BYTES)
        self._subject = " ".join([*map(str, identity), sample.hex()])

    def read(self) -> str | None:
        try:
            line = self._place.read_text("ascii")
        except (OSError, UnicodeDecodeError):
            return None
        digest = line.partition(" ")[0]
        return digest if line == self._line(digest) else None

    def write(self, digest: str) -> None:
        self._place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._place.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_text(self._line(digest), "ascii")
            draft.replace(self._place)
        finally:
            draft.unlink(missing_ok=True)

    def _line(self, digest: str) -> str:
        seal = hashlib.sha256(f"{self._subject} {digest}".encode()).hexdigest()
        return f"{digest} {seal}\n"


def cache_folder() -> Path:
    # pathlib's expansion raises for a user who has no home, as in many containers.
    cache = environment.variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "shunter")


def _folder() -> Path:
    return cache_folder() / f"digests-{FORMAT_VERSION}"
