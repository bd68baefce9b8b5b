"""Notices when a file that is being streamed is written to."""

import os
import time

from shunter.errors import EngineError
from shunter.plan import Extent, Stamp

_SETTLING_SECONDS = 0.05
"""A rename stamps the file a moment before the names change."""


class FileWatch:
    """The descriptor keeps its bytes when the file is renamed, replaced by a rename or deleted."""

    def __init__(self, descriptor: int, sample: Extent) -> None:
        self._descriptor = descriptor
        self._path = sample.path
        self._seen = os.fstat(descriptor)
        sample.require_unchanged(self._seen)

    def check(self) -> None:
        """Vouches for every read that has finished, since a write stamps before it writes."""
        if Stamp.of(os.fstat(self._descriptor)) == Stamp.of(self._seen):
            return
        time.sleep(_SETTLING_SECONDS)
        status = os.fstat(self._descriptor)
        if self._written(status):
            raise EngineError(
                f"{self._path.name} was changed while it was being streamed. Restart the "
                "server, and replace such a file with mv, not cp"
            )
        self._seen = status

    def _written(self, now: os.stat_result) -> bool:
        seen = self._seen
        if (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
            return True
        # A writer can put that time back, so the change must have some other explanation.
        return _attributes(now) == _attributes(seen) and self._still_at_its_path(now)

    def _still_at_its_path(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(status, self._path.stat())
        except OSError:
            return False


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
