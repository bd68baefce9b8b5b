"""The package gate, for a projector that lies in another folder than its model."""

import json
import shlex
import shutil

import pytest

from shunter import runtime
from shunter.checkpoints.pins import open_pinned, write_pins
from shunter.errors import LoadError
from shunter.settings import Settings
from tests.cli.support import shunter
from tests.vision.tiny import converted

MODEL = str(converted("idefics3")[0])


@pytest.fixture
def projector(tmp_path):
    return shutil.copy(converted("idefics3")[1], tmp_path / "mmproj.gguf")


@pytest.fixture
def pins(tmp_path):
    return tmp_path / "pins.json"


def reads_images(pins, projector):
    started = runtime.start(Settings(MODEL, pins=str(pins), mmproj=projector and str(projector)))
    started.engine.close()
    return started.tower is not None


def test_a_pinned_projector_is_optional_but_cannot_change(projector, pins):
    write_pins(open_pinned(MODEL, mmproj=str(projector)), pins)
    assert reads_images(pins, projector) and not reads_images(pins, None)
    projector.write_bytes(b"X" + projector.read_bytes()[1:])
    with pytest.raises(LoadError, match=r"mmproj\.gguf has SHA-256"):
        reads_images(pins, projector)


def test_a_pinned_projector_admits_no_other(projector, pins):
    write_pins(open_pinned(MODEL, mmproj=str(projector)), pins)
    with pytest.raises(LoadError, match=r"other\.gguf would be read, but has no pin"):
        reads_images(pins, projector.rename(projector.with_name("other.gguf")))


def test_pins_without_a_projector_refuse_one_until_their_command_is_run(projector, pins):
    write_pins(open_pinned(MODEL), pins)
    assert set(json.loads(pins.read_text())) == {"revision", "identity", "files"}
    assert not reads_images(pins, None)
    with pytest.raises(LoadError, match=r"mmproj\.gguf would be read, but has no pin") as caught:
        reads_images(pins, projector)

    program, *arguments = shlex.split(str(caught.value).split("`")[1])
    assert program == "shunter"
    shunter(*arguments)
    assert reads_images(pins, projector)


def test_the_digest_does_not_depend_on_where_the_projector_lies(tmp_path):
    model = shutil.copy(MODEL, tmp_path / "m.gguf")
    before, after = (shutil.copy(converted("idefics3")[1], tmp_path / name) for name in "az")
    digests = {open_pinned(str(model), mmproj=str(each)).digest() for each in (before, after)}
    assert len(digests) == 1
