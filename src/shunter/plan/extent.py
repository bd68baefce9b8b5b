"""Runs of bytes in a checkpoint's files, which can be read only while the file stays as it was."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shunter.errors import LoadError


class Stamp(NamedTuple):
    """What any write changes. The inode is left out, as some network mounts renumber theirs."""

    size: int
    modified: int
    changed: int
    """Unlike `modified`, no program can set it. Renaming, linking and chmod also move it."""

    @staticmethod
    def of(status: os.stat_result) -> Stamp:
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True, slots=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int
    stamp: Stamp | None = field(default=None, compare=False)
    """Of the file that the offset was found in. None takes that of the file as it is now."""

    def __post_init__(self) -> None:
        if self.stamp is None:
            object.__setattr__(self, "stamp", Stamp.of(self.path.stat()))

    def read(self) -> NDArray[np.uint8]:
        # Read, not mapped: mapped pages would count as resident beside the packed copy.
        try:
            with self.path.open("rb") as file:
                data = np.fromfile(file, np.uint8, self.size, offset=self.offset)
                self.require_unchanged(os.fstat(file.fileno()))  # A write stamps before it writes.
        except OSError as error:
            raise LoadError(f"{self.path} cannot be read: {error.strerror}") from error
        if data.size != self.size:
            raise LoadError(f"{self.path} is truncated at byte {self.offset + data.size}")
        return data

    def require_unchanged(self, status: os.stat_result) -> None:
        if Stamp.of(status) != self.stamp:
            raise LoadError(
                f"{self.path} changed while it was being read: start again once it is whole"
            )
