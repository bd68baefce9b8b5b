"""The folder's bound, its permissions, and other people's files."""

import os
import shutil
import stat

import pytest

from shunter.engine.cache.disk import Folder
from shunter.engine.cache.disk.folder import FREE_BYTES, Write
from shunter.errors import LoadError
from tests.disk.support import ask, cached_tokens, entries, opened, size_of, text

STATE = bytes(4092)
"""With its checksum, one block of a disk."""


def name(number):
    return f"{number:032x}"


def add(folder, *numbers):
    """A higher number has been used more recently."""
    folder.write([Write(name(number), number, STATE) for number in numbers])


def kept(folder):
    return [int(file.stem, 16) for file in entries(folder.path.parent)]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_least_recently_used_make_way_whoever_wrote_them(tmp_path):
    one, two = Folder(tmp_path, 3 * 4096), Folder(tmp_path, 3 * 4096)
    add(one, 2, 3)
    add(two, 4)
    one.write([Write(name(2), 9, None)])
    add(two, 5, 1)
    assert kept(one) == [2, 4, 5]
    Folder(tmp_path, 4096).write([])
    assert kept(one) == [2]


def test_a_prompt_that_is_larger_than_the_bound_keeps_its_start(tmp_path):
    prompt = text(1500)
    settings = {"cache_dir_mb": 1, "dtype": "float32", "chunk_size": 100}
    for each in text(40, seed=1), prompt, prompt:
        with opened("dense", tmp_path, **settings) as engine:
            cached = ask(engine, each).cached_tokens
    assert 0.7 * 2**20 < size_of(tmp_path) <= 2**20
    assert cached == 16 * len(entries(tmp_path)) < 1488


def test_it_leaves_room_on_the_disk(tmp_path, monkeypatch):
    folder, usage = Folder(tmp_path, 1 << 30), shutil.disk_usage(tmp_path)

    def with_room_for(count):
        free = FREE_BYTES + count * 4096
        monkeypatch.setattr(
            shutil,
            "disk_usage",
            lambda _: usage._replace(total=1 << 40, free=free - size_of(tmp_path)),
        )

    with_room_for(3)
    add(folder, 1, 2, 3, 4)
    assert kept(folder) == [2, 3, 4]
    with_room_for(1)
    add(folder, 5)
    assert kept(folder) == [5]


def test_files_that_are_copied_in_count_towards_the_bound(tmp_path):
    source, target = Folder(tmp_path / "source", 1 << 20), Folder(tmp_path / "target", 1 << 20)
    add(source, 1, 2)
    add(target, 3)
    shutil.copytree(source.path, target.path, dirs_exist_ok=True)
    assert target.read(name(1), state := bytearray(len(STATE))) and state == STATE
    Folder(tmp_path / "target", 2 * 4096).write([])
    assert len(kept(target)) == 2


def test_only_its_owner_can_read_it_even_after_a_careless_copy(tmp_path):
    previous = os.umask(0)
    try:
        add(folder := Folder(tmp_path / "new", 1 << 20), 1)
    finally:
        os.umask(previous)
    assert (mode(folder.path.parent), mode(folder.path)) == (0o700, 0o700)
    assert {*map(mode, folder.path.iterdir())} == {0o600}
    folder.path.chmod(0o755)
    assert mode(Folder(tmp_path / "new", 1 << 20).path) == 0o700


def test_a_home_folder_loses_no_file_and_keeps_its_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tmp_path.chmod(0o755)
    folder = Folder("~", 4096)
    foreign = [tmp_path / f"{name(1)}.state", folder.path / "notes.state", folder.path / name(1)]
    for file in foreign:
        file.write_text("mine")
    add(folder, 1, 2)
    folder.clear()
    assert [file.read_text() for file in foreign] == ["mine"] * 3
    assert name(2) not in folder and mode(tmp_path) == 0o755


def test_a_place_that_cannot_be_private_stops_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match=r"--cache-dir: cannot use .*: File exists"):
        Folder(tmp_path / "file", 1)
    (tmp_path / "shunter-prefixes").symlink_to(tmp_path)
    with pytest.raises(LoadError, match="it is a link"):
        Folder(tmp_path, 1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(LoadError, match="belongs to another user"):
        Folder(tmp_path / "theirs", 1)


def test_settings_that_leave_the_folder_unused_say_so(tmp_path, caplog):
    cached_tokens("dense", tmp_path / "unused", text(40), prefix_caching=False)
    cached_tokens("dense", None, text(40), cache_dir_mb=5)
    warned = [line.split()[0] for line in caplog.messages if "has no effect" in line]
    assert warned == ["--cache-dir", "--cache-dir-mb"] and not (tmp_path / "unused").exists()


@pytest.mark.parametrize(("folder", "size"), [("", 1), ("cache", 0)])
def test_an_empty_name_or_bound_is_refused(folder, size, tmp_path):
    with pytest.raises(LoadError, match="cache_dir"):
        cached_tokens("dense", folder and tmp_path, text(40), cache_dir_mb=size)
