"""Direct reads, and falling back from them."""

import errno
import os
import random
from contextlib import closing

import pytest

from shunter.backends.cpu.files import Files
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
    parts = files.read(extents)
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
    real, other = os.open, extents[0].path.with_name("other")
    other.write_bytes(DATA[::-1])
    monkeypatch.setattr(
        os, "open", lambda path, flags: real(other if flags & os.O_DIRECT else path, flags)
    )
    assert_reads_correctly(extents)
    assert "through the page cache" in caplog.text


@pytest.mark.parametrize("direct", [True, False])
def test_a_run_that_the_file_cuts_short_is_an_error_that_names_the_file(extents, direct):
    with closing(Files(extents, direct)) as files:
        os.truncate(extents[0].path, len(DATA) - 1)
        with pytest.raises(OSError, match=f"weights: the file ends before byte {len(DATA)}"):
            files.read(extents)
