"""Tables that a token only looks a row up in stay on disk."""

import time
from array import array
from contextlib import closing
from itertools import count

import gguf
import numpy as np
import pytest

from shunter.backends.cpu import CpuBackend, files, host
from shunter.backends.cpu.budget import MB
from shunter.backends.cpu.program import UNREADABLE_TABLE
from shunter.backends.limits import Limits
from shunter.backends.step import Readout, Segment
from shunter.checkpoints import fp8
from shunter.engine import Request
from shunter.errors import EngineError
from shunter.plan import Activate, Activation, DType, Embed, Extent, Lookup, Plan, Tensor
from shunter.sampling import Sampling
from shunter.settings import Quantization, Settings
from tests.support.models import running, tiny_model

TOKENS, WIDTH, HEADER = 70, 96, 13
VALUES = np.random.default_rng(0).normal(size=(TOKENS, WIDTH)).astype(np.float32)


def load(table, **settings):
    """A plan whose result is the rows, times 1."""
    zeros = Embed(Tensor.of(np.zeros((table.shape[0], 1))))
    plan = Plan(Lookup(table) * Activate(zeros, Activation.SIGMOID) * 2.0)
    return closing(CpuBackend(Settings("", **settings)).load(plan, Limits(16, 2, 16)))


def written(path, kind="F32"):
    """The table in a file, and its values."""
    data = gguf.quantize(VALUES, gguf.GGMLQuantizationType[kind])
    path.write_bytes(bytes(HEADER) + data.tobytes())
    time.sleep(0.02)  # Two writes within one tick of the system's clock are stamped alike.
    table = Tensor("table", DType[kind], VALUES.shape, (Extent(path, HEADER, data.nbytes),))
    return table, gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


def segment(tokens, outputs=None):
    count = len(tokens)
    return Segment(
        array("i", tokens), 0, count, outputs or count, array("i"), readout=Readout.HIDDEN
    )


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("quantization", [Quantization.NONE, Quantization.INT4])
def test_rows_are_read_as_they_are_stored(tmp_path, kind, quantization):
    table, values = written(tmp_path / "table", kind)
    with load(table, quantization=quantization) as program:
        first, second = program.run([segment([69, 0, 7, 69], 3), segment([7, 8])]).outcomes
    np.testing.assert_array_equal(first.rows, values[[0, 7, 69]])
    np.testing.assert_array_equal(second.rows, values[[7, 8]])


def test_a_table_larger_than_memory_loads(tmp_path, monkeypatch):
    path, shape = tmp_path / "table", (1 << 16, 1 << 12)
    with path.open("wb") as file:
        file.truncate(1024 * MB)
    monkeypatch.setattr(host, "free_memory", lambda: 128 * MB)
    table = Tensor("table", DType.F32, shape, (Extent(path, 0, 1024 * MB),))
    with load(table) as program:
        assert not program.run([segment([65_535])]).outcomes[0].rows.any()


def test_a_row_that_cannot_be_read_fails_only_its_own_sequence(tmp_path, monkeypatch, caplog):
    table, values = written(tmp_path / "table")
    read = files._read

    def fail_at_row_3(descriptor, extent):
        if extent == table.rows(3, 4).extents[0]:
            raise OSError("a bad sector")
        return read(descriptor, extent)

    monkeypatch.setattr(files, "_read", fail_at_row_3)
    with load(table) as program:
        failed, other = program.run([segment([2, 3]), segment([4])]).outcomes
    assert (failed.error, other.error) == (UNREADABLE_TABLE, None)
    assert "a bad sector" in caplog.text
    np.testing.assert_array_equal(other.rows, values[[4]])


def test_an_fp8_row_that_holds_nan_fails_only_its_own_sequence(tmp_path):
    path, codes = tmp_path / "table", np.full((TOKENS, WIDTH), 0x38, np.uint8)  # Each is 1.
    codes[3, 5] = 0x7F
    path.write_bytes(codes.tobytes() + np.arange(TOKENS, dtype=np.float32).tobytes())
    values = Tensor("w", DType.F8_E4M3, codes.shape, (Extent(path, 0, codes.size),))
    scales = Tensor("w_scale", DType.F32, (TOKENS, 1), (Extent(path, codes.size, 4 * TOKENS),))
    with load(fp8.with_scales({"w": values, "w_scale": scales}, [])["w"]) as program:
        failed, other = program.run([segment([2, 3]), segment([4])]).outcomes
    assert (failed.error, other.error) == (UNREADABLE_TABLE, None)
    np.testing.assert_array_equal(other.rows, np.full((1, WIDTH), 4))


def test_a_step_whose_rows_could_not_be_read_stays_out_of_the_prefix_cache(monkeypatch):
    request = Request(list(range(4, 104)), 4, Sampling(logprobs=1))
    reads, read = count(), files._read

    def fail_in_the_second_chunk(*arguments):
        if next(reads) == 40:
            raise OSError("a bad sector")
        return read(*arguments)

    with running(tiny_model("gemma4-e"), "cpu", chunk_size=32) as engine:
        monkeypatch.setattr(files, "_read", fail_in_the_second_chunk)
        failed, again = (engine.complete([request])[0] for _ in range(2))
        engine.purge_cache().result()
        (fresh,) = engine.complete([request])
    assert (failed.error, again.cached_tokens, fresh.cached_tokens) == (UNREADABLE_TABLE, 32, 0)
    assert (again.tokens, again.logprobs) == (fresh.tokens, fresh.logprobs)


def test_its_file_may_be_deleted_but_not_written_to(tmp_path):
    table, values = written(tmp_path / "table")
    with load(table) as program, (tmp_path / "table").open("r+b") as file:
        (tmp_path / "table").unlink()
        np.testing.assert_array_equal(program.run([segment([5])]).outcomes[0].rows, values[[5]])
        file.write(b"ab")
        file.flush()
        with pytest.raises(EngineError, match="table was changed"):
            program.run([segment([5])])
