"""The fingerprint covers every byte, and a restart reads none of them."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shunter import runtime
from shunter.checkpoints import digests, open_checkpoint
from shunter.checkpoints.digests import file_digests
from shunter.errors import LoadError
from shunter.settings import Settings
from tests.support.models import CONFIGS, tiny_model, write_model

CHUNK = 16 << 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shunter" / "digests-1"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(np.random.default_rng(0).bytes(2 << 20))
    return tmp_path / "weights"


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read whole."""
    names, hash_chunk = [], digests._hash_chunk
    monkeypatch.setattr(
        digests, "_hash_chunk", lambda path, at: names.append(path.name) or hash_chunk(path, at)
    )
    return names


def documented_digest(path):
    data = path.read_bytes()
    chunks = (hashlib.sha256(data[at : at + CHUNK]).digest() for at in range(0, len(data), CHUNK))
    return hashlib.sha256(b"".join(chunks)).hexdigest()


def overwrite(path, offset, data):
    """In place, and with the time of modification put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fingerprint(model):
    started = runtime.start(Settings(str(model)))
    started.engine.close()
    return started.fingerprint


def test_two_swapped_rows_change_the_fingerprint_and_a_copy_does_not(tmp_path, hashed):
    folder = write_model(CONFIGS["llama"] | {"intermediate_size": 24_000}, tmp_path / "model")
    weights = folder / "model.safetensors"
    assert weights.stat().st_size > CHUNK
    original = fingerprint(folder)
    assert fingerprint(shutil.copytree(folder, tmp_path / "elsewhere")) == original
    hashed.clear()
    assert fingerprint(folder) == original
    assert weights.name not in hashed

    rows = open_checkpoint(folder).tensors["model.embed_tokens.weight"].rows(70, 72)
    overwrite(weights, rows.extents[0].offset, rows.read()[::-1].tobytes())
    assert fingerprint(folder) != original


@pytest.mark.parametrize("size", [0, 1, CHUNK, CHUNK + 1])
def test_digest_is_the_documented_one(size, file):
    file.write_bytes(np.random.default_rng(0).bytes(size))
    assert file_digests([file]) == file_digests([file]) == [documented_digest(file)]


def test_entry_has_the_documented_format(file, cache):
    (digest,), stat, data = file_digests([file]), file.stat(), file.read_bytes()
    sample = b"".join(data[index * len(data) // 16 :][:4096] for index in range(16))
    identity = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    sealed = " ".join([*map(str, identity), hashlib.sha256(sample).hexdigest(), digest])
    (entry,) = cache.iterdir()
    assert entry.name == hashlib.sha256(bytes(file.resolve())).hexdigest()
    assert entry.read_text() == f"{digest} {hashlib.sha256(sealed.encode()).hexdigest()}\n"


def test_write_straight_after_hashing_is_seen_behind_a_link_named_for_the_contents(file, cache):
    blob = file.rename(file.with_name(hashlib.sha256(file.read_bytes()).hexdigest()))
    file.symlink_to(blob)
    for value in range(5):
        overwrite(blob, 5000, bytes([value]))
        assert file_digests([file]) == [documented_digest(blob)]
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(("changed", "least"), [(7 * 10**9, 2), (7 * 10**9 + 10**7, 0.01)])
def test_hashing_waits_out_the_tick_of_a_coarse_clock(changed, least, file, monkeypatch):
    """A write within that tick leaves the identity as it was."""
    identity = digests.Identity.of(file)._replace(changed=changed)
    monkeypatch.setattr(digests.Identity, "of", lambda _: identity)
    monkeypatch.setattr(
        digests.time, "sleep", lambda seconds: seconds >= least and overwrite(file, 5000, b"late")
    )
    file_digests([file])
    assert b"late" in file.read_bytes()
    assert file_digests([file]) == [documented_digest(file)]


def test_other_weights_are_told_apart_where_timestamps_are_fixed(file, monkeypatch):
    identity = digests.Identity.of(file)
    monkeypatch.setattr(digests.Identity, "of", lambda _: identity)
    file_digests([file])
    file.write_bytes(file.read_bytes()[::-1])
    assert file_digests([file]) == [documented_digest(file)]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda line: line[:70], lambda line: b"\xff" + line, lambda line: line[1:]],
    ids=["empty", "cut", "binary", "another digest"],
)
def test_damaged_entry_is_a_miss_and_is_mended(damage, file, cache):
    file_digests([file])
    (entry,) = cache.iterdir()
    line = entry.read_bytes()
    entry.write_bytes(damage(line))
    assert file_digests([file]) == [documented_digest(file)]
    assert entry.read_bytes() == line


def test_cache_that_cannot_be_written_costs_only_time(file, tmp_path, caplog):
    (tmp_path / "cache").write_text("Not a folder, even for root.")
    assert file_digests([file]) == [documented_digest(file)]
    assert "hashed again at each start" in caplog.text


def test_simultaneous_starts_agree_and_leave_one_entry(file, cache):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(file_digests, [[file]] * 8)) == [[documented_digest(file)]] * 8
    assert len(list(cache.iterdir())) == 1


def test_long_first_hashing_is_announced_once(file, monkeypatch, caplog):
    monkeypatch.setattr(digests, "_ANNOUNCED_BYTES", file.stat().st_size)
    with caplog.at_level("INFO"):
        file_digests([file]), file_digests([file])
    assert caplog.text.count("for the fingerprint") == 1


def test_file_that_changes_while_it_loads_stops_the_start(tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")

    def progress(*_):
        os.utime(folder / "model.safetensors", ns=(1, 1))

    with pytest.raises(LoadError, match=r"model\.safetensors changed while it was being read"):
        runtime.start(Settings(str(folder)), progress=progress)
