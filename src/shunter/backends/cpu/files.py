"""Reads runs of bytes from a checkpoint's files, past the page cache where that is possible."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shunter.backends.cpu import _native
from shunter.backends.cpu.watch import FileWatch
from shunter.errors import LoadError
from shunter.plan import Extent

log = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

_SAMPLE_BYTES = 64 << 10


class Files:
    """Stays open, so that moving a checkpoint, or another over it, does not disturb its server."""

    def __init__(self, extents: Iterable[Extent], direct: bool) -> None:
        samples = {extent.path: extent for extent in extents}
        self._descriptors: dict[Path, int] = {}
        self._watches = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for path, sample in samples.items():
                self._descriptors[path] = _open(sample, direct)
                self._watches.append(FileWatch(self._descriptors[path], sample))
            on_failure.pop_all()

    def descriptor(self, path: Path) -> int:
        return self._descriptors[path]

    def read(self, extents: Iterable[Extent]) -> list[Bytes]:
        """Raises `OSError` if one cannot be read whole."""
        return [_read(self._descriptors[extent.path], extent) for extent in extents]

    def expect(self, extents: Iterable[Extent]) -> None:
        """Has the disk fetch them all at once, into the page cache."""
        if sys.platform == "linux":
            for each in extents:
                descriptor = self._descriptors[each.path]
                os.posix_fadvise(descriptor, each.offset, each.size, os.POSIX_FADV_WILLNEED)

    def check(self) -> None:
        """Raises `EngineError` if what has been read may not be what was loaded."""
        for watch in self._watches:
            watch.check()

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _read(descriptor: int, extent: Extent) -> Bytes:
    try:
        stored = _native.Extent(descriptor, extent.offset, extent.size).read()
    except OSError as error:
        raise OSError(f"{extent.path}: {error}") from error
    return np.frombuffer(stored, np.uint8)


def _open(sample: Extent, direct: bool) -> int:
    if sys.platform == "linux" and direct:
        try:
            return _open_direct(sample, os.O_DIRECT)
        except OSError as error:
            log.warning("Reading %s through the page cache: %s", sample.path.name, error)
    try:
        descriptor = os.open(sample.path, os.O_RDONLY)
    except OSError as error:
        raise LoadError(f"{sample.path} cannot be opened: {error.strerror}") from error
    if sys.platform == "linux":  # What follows an expert in the file is seldom wanted next.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return descriptor


def _open_direct(sample: Extent, flag: int) -> int:
    """Some file systems accept direct reads and then return other bytes, so one is checked."""
    sample = replace(sample, size=min(sample.size, _SAMPLE_BYTES))
    with contextlib.ExitStack() as on_failure:
        descriptor = os.open(sample.path, os.O_RDONLY | flag)
        on_failure.callback(os.close, descriptor)
        if not np.array_equal(_read(descriptor, sample), sample.read()):
            raise OSError("direct reads return the wrong bytes")
        on_failure.pop_all()
    return descriptor
