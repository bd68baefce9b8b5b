"""Direct reads, and falling back from them."""

import errno
import fcntl
import os
import random

import pytest

from shunter.backends.cpu.files import Buffer, Files
from shunter.plan import Extent

direct_reads = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs direct reads")

DATA = random.Random(0).randbytes(3_000_001)
RUNS = [(0, 1), (4095, 2), (4096, 4096), (32, 2_500_000), (len(DATA) - 5, 5)]


@pytest.fixture
def extents(tmp_path):
    (tmp_path / "weights").write_bytes(DATA)
    return [Extent(tmp_path / "weights", *run) for run in RUNS]


def assert_reads_correctly(extents, direct=True):
    files = Files(extents, direct)
    parts = files.read(extents, Buffer())
    files.close()
    assert [part.tobytes() for part in parts] == [DATA[at : at + size] for at, size in RUNS]


@pytest.mark.parametrize("direct", [True, False])
def test_runs_of_any_alignment_are_read_up_to_the_last_byte(extents, direct):
    assert_reads_correctly(extents, direct)


@direct_reads
def test_a_file_system_that_refuses_direct_reads_is_read_buffered(extents, monkeypatch, caplog):
    real = os.open

    def refusing(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags)

    monkeypatch.setattr(os, "open", refusing)
    assert_reads_correctly(extents)
    assert "through the page cache" in caplog.text


@direct_reads
def test_a_file_system_whose_direct_reads_lie_is_read_buffered(extents, monkeypatch, caplog):
    real = os.preadv

    def lying(descriptor, buffers, offset):
        direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        return real(descriptor, buffers, 0 if direct else offset)

    monkeypatch.setattr(os, "preadv", lying)
    assert_reads_correctly(extents)
    assert "through the page cache" in caplog.text


def test_a_short_read_is_continued(extents, monkeypatch):
    real = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, rooms, at: real(file, [rooms[0][:8192]], at))
    assert_reads_correctly(extents)
