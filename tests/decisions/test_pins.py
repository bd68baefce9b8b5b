"""The package gate."""

import hashlib
import json
import shutil

import pytest

from shunter import preparation, runtime
from shunter.checkpoints import CATALOGUE, open_checkpoint, pins
from shunter.checkpoints.pins import Pins, open_pinned, write_pins
from shunter.errors import LoadError
from shunter.settings import Settings
from tests.decisions.vela import PACKAGES
from tests.support.models import DATA, tiny_gguf, tiny_model

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGES["decoder"], tmp_path / "package")


@pytest.fixture
def pin_file(package, tmp_path):
    write_pins(open_checkpoint(package), tmp_path / "pins.json")
    return tmp_path / "pins.json"


@pytest.fixture
def refusal(monkeypatch):
    """Why a start failed. It must fail before a model is built."""
    monkeypatch.setattr(preparation, "load_model", lambda _: pytest.fail("the gate let it through"))

    def start(model, pins=None, **settings):
        with pytest.raises(LoadError) as caught:
            runtime.start(Settings(str(model), pins=pins and str(pins), **settings))
        return str(caught.value)

    return start


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_pins_cover_every_file_with_its_size_and_digest(package, pin_file):
    assert json.loads(pin_file.read_text())["files"] == {
        path.name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for path in package.iterdir()
        for data in [path.read_bytes()]
    }


@pytest.mark.parametrize("name", sorted(path.name for path in PACKAGES["decoder"].iterdir()))
def test_a_changed_byte_a_wrong_size_or_a_missing_file_is_refused(package, pin_file, refusal, name):
    size = (package / name).stat().st_size
    flip_last_byte(package / name)
    assert f"{name} has SHA-256" in refusal(package, pin_file)
    (package / name).write_bytes(b"{}")
    assert f"{name} has 2 bytes, not {size:,}" in refusal(package, pin_file)
    (package / name).unlink()
    assert f"{name} is missing" in refusal(package, pin_file)


def test_a_directory_symlink_is_refused(package, pin_file, refusal):
    (package / "onnx").symlink_to(package.parent)
    assert "onnx is a symbolic link to a directory" in refusal(package, pin_file)


def test_the_wrong_member_is_refused(pin_file, refusal):
    assert "is 'vela2-unified', not 'vela2-decoder'" in refusal(PACKAGES["unified"], pin_file)
    by_name = refusal("vela-2.0-0.3b", checkpoint=str(PACKAGES["decoder"]))
    assert "is 'vela2-decoder', not 'vela2-unified'" in by_name


def test_a_file_that_would_be_read_needs_a_pin(package, pin_file, refusal):
    (package / "generation_config.json").write_text("{}")
    assert "generation_config.json would be read, but has no pin" in refusal(package, pin_file)


def test_the_built_in_pins_apply_to_any_folder_of_their_family(refusal):
    assert "bytes, not 1,236,473,252" in refusal(PACKAGES["unified"])
    assert "not 'vllm-sr/Vela-2.0-0.8B'" in refusal(PACKAGES["decoder"])


@pytest.mark.parametrize("size", ["0.3B", "0.8B"])
def test_the_built_in_pins_name_the_catalogues_revision(size):
    built_in = Pins.read(pins._BUILT_IN / f"Vela-2.0-{size}.json")
    assert built_in.revision == CATALOGUE[f"vela-2.0-{size.lower()}"].revision


def test_a_hub_snapshot_passes_and_its_revision_is_pinned(package, tmp_path, monkeypatch):
    revision = "ab" * 20
    snapshot = tmp_path / "hub" / "models--someone--vela" / "snapshots" / revision
    snapshot.mkdir(parents=True)
    for path in package.iterdir():
        (snapshot / path.name).symlink_to(path)
    (snapshot / "README.md").write_text("Not read.")
    (snapshot / "modeling_vela2.py").write_text("raise SystemExit")
    write_pins(open_checkpoint(snapshot), tmp_path / "pins.json")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_pinned("someone/vela", pins=str(tmp_path / "pins.json")).path == snapshot


def test_a_check_by_size_alone_and_no_check_at_all_are_announced(package, pin_file, caplog):
    document = json.loads(pin_file.read_text())
    del document["files"][SHARD]["sha256"]
    pin_file.write_text(json.dumps(document))
    open_pinned(str(package), pins=str(pin_file))
    assert f"{SHARD} is checked by its size alone" in caplog.text
    open_pinned(str(package), pins="none")
    assert "gate is off" in caplog.text


@pytest.mark.parametrize("source", [DATA / "monarch" / "tiny-monarch", tiny_gguf("qwen2")])
def test_any_model_can_be_pinned(source, tmp_path, refusal):
    model = (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    write_pins(open_checkpoint(model), tmp_path / "pins.json")
    assert open_pinned(str(model), pins=str(tmp_path / "pins.json")).tensors
    weights = model / "final.jld2" if source.is_dir() else model
    flip_last_byte(weights)
    assert f"{weights.name} has SHA-256" in refusal(model, tmp_path / "pins.json")


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        ({}, "files is missing"),
        ({"file": {}}, "file has no place"),
        ({"files": {"../secret": {"size": 1}}}, "not a file in one folder"),
        ({"files": {"config.json": {}}}, "sha256 is missing"),
        ({"files": {"config.json": {"sha256": "abc"}}}, "64 hexadecimal digits"),
    ],
)
def test_a_faulty_pin_file_is_refused(package, tmp_path, refusal, document, complaint):
    (tmp_path / "faulty.json").write_text(json.dumps(document))
    assert complaint in refusal(package, tmp_path / "faulty.json")


def test_empty_name_does_not_turn_the_gate_off(refusal):
    assert "--pins is empty" in refusal(tiny_gguf("qwen2"), "")


def test_named_template_needs_a_pin_of_its_own(package, pin_file, refusal):
    name = "additional_chat_templates/tool_use.jinja"
    (package / name).parent.mkdir()
    (package / name).write_text("With tools.")
    assert f"{name} would be read, but has no pin" in refusal(package, pin_file)
    write_pins(open_checkpoint(package), pin_file)
    assert package / name in open_pinned(str(package), pins=str(pin_file)).files
    flip_last_byte(package / name)
    assert f"{name} has SHA-256" in refusal(package, pin_file)


def test_second_copy_of_the_template_needs_a_pin_only_if_it_differs(tmp_path, refusal):
    """SmolVLM is published so, and pins of version 0.2.0 leave that copy out."""
    model, pin_file = shutil.copytree(tiny_model("llama"), tmp_path / "m"), tmp_path / "pins.json"
    (model / "preprocessor_config.json").write_text("{}")
    write_pins(open_checkpoint(model), pin_file)
    template = open_checkpoint(model).vocabulary().chat_template
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert open_pinned(str(model), pins=str(pin_file)).vocabulary().chat_template == template
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "Another."}))
    assert "chat_template.json would be read, but has no pin" in refusal(model, pin_file)
