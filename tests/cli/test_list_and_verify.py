"""`shunter list` and `shunter verify`, as a user runs them."""

import numpy as np
import pytest
from gguf import GGUFReader

from shunter.checkpoints import CATALOGUE
from shunter.plan import Tensor
from tests.cli.support import shunter
from tests.support.models import DATA, edited, tiny_gguf, tiny_model
from tests.vision.tiny import converted


def test_list_gives_each_model_a_line():
    lines = shunter("list").stdout.splitlines()
    for name, entry in CATALOGUE.items():
        assert any(line.startswith(name) and entry.repository in line for line in lines)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            DATA / "token-routed" / "tiny-tr-moe",
            ["1,017,224", "70 loaded", "4 that are not needed"],
        ),
        (tiny_gguf("qwen3.5-moe"), ["qwen3_5_moe_text", "16 tokens, bit for bit"]),
    ],
    ids=["token-routed", "hybrid"],
)
def test_verify_reports_the_load_and_the_check(model, expected):
    result = shunter("verify", model)
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in expected), result.stdout


@pytest.mark.parametrize(
    ("norm", "message"),
    [(None, "tensor model.norm.weight is missing"), (Tensor.of(np.full(64, np.nan)), "finite")],
    ids=["missing", "nan"],
)
def test_verify_fails_in_one_line_and_pins_nothing(norm, message, tmp_path):
    folder = edited(tiny_model("llama"), tmp_path, tensors={"model.norm.weight": norm})
    result = shunter("verify", folder, "--write-pins", tmp_path / "pins.json")
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "pins.json").exists()


def test_verify_loads_a_projector_and_sends_an_image_through_it():
    model, projector = converted("idefics3")
    result = shunter("verify", model, "--mmproj", projector)
    assert result.returncode == 0, result.stderr
    shown = {line[:12].strip(): line[12:] for line in result.stdout.splitlines()}
    tensors = sum(len(GGUFReader(path).tensors) for path in (model, projector))
    assert shown["Tensors"].startswith(f"{tensors} loaded")
    assert "bit for bit" in shown["Image"]

    spoilt = "from shunter.backends.cpu.program import CpuProgram as P; sound = P.__call__\n"
    spoilt += "P.__call__ = lambda *rows: sound(*rows) * float('nan')"
    result = shunter("verify", model, "--mmproj", projector, prelude=spoilt)
    assert result.returncode == 1
    assert "finite" in result.stderr.splitlines()[-1]


def test_written_pins_accept_the_model_and_refuse_another(tmp_path):
    pins = tmp_path / "pins.json"
    assert shunter("verify", tiny_model("llama"), "--write-pins", pins).returncode == 0
    assert shunter("verify", tiny_model("llama"), "--pins", pins).returncode == 0
    assert "config.json" in shunter("verify", tiny_model("llama-yarn"), "--pins", pins).stderr


def test_package_that_the_built_in_pins_refuse_can_be_pinned(tmp_path):
    package, pins = DATA / "vela" / "tiny-unified", tmp_path / "pins.json"
    assert "see --pins" in shunter("verify", package).stderr
    assert shunter("verify", package, "--write-pins", pins).returncode == 0
    assert "alone and in a batch" in shunter("verify", package, "--pins", pins).stdout
