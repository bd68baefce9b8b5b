"""Text files saved with a byte-order mark and CRLF work like clean ones."""

import codecs
import shutil

import pytest

from shunter import LLM, SamplingParams
from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.pins import open_pinned, write_pins
from shunter.cli.requests import chat_settings
from shunter.errors import LoadError
from tests.support.models import DATA
from tests.support.server import TINY

TEXT_FILES = (".json", ".jinja", ".toml", ".txt")


def save_on_windows(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def chat(folder):
    params = SamplingParams(max_tokens=8, seed=1, logprobs=1)
    with LLM(folder, threads=1) as llm:
        return llm.chat([{"role": "user", "content": "the harbour town"}], params)


@pytest.mark.parametrize("clean", [TINY, DATA / "monarch/tiny-monarch"], ids=lambda p: p.name)
def test_a_model_saved_on_windows_gives_the_same_answer(clean, tmp_path):
    copy = shutil.copytree(clean, tmp_path / "copy")
    for path in copy.iterdir():
        if path.suffix in TEXT_FILES:
            save_on_windows(path)
    assert chat(copy) == chat(clean)


def test_a_template_given_by_flag_loses_its_mark_and_returns(tmp_path):
    template = "{% for message in messages %}\n{{ message.content }}\n{% endfor %}\n"
    path = tmp_path / "template.jinja"
    path.write_text(template)
    save_on_windows(path)
    assert chat_settings(str(path)).template == template


def test_a_pin_file_is_read_but_a_pinned_file_must_keep_its_bytes(tmp_path):
    model, pins = shutil.copytree(TINY, tmp_path / "model"), tmp_path / "pins.json"
    write_pins(open_checkpoint(model), pins)
    save_on_windows(pins)
    assert open_pinned(str(model), None, str(pins)).path == model
    save_on_windows(model / "config.json")
    with pytest.raises(LoadError, match=r"config\.json"):
        open_pinned(str(model), None, str(pins))
