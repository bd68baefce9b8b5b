"""A template is found wherever transformers or llama.cpp's converter puts it."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, Idefics3Processor

from shunter.checkpoints import open_vocabulary
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.models import tiny_gguf, tiny_model

NAMED = {
    "default": "  {% macro show(m) %}<{{ m.content }}>{% endmacro %}\n{{ show(messages[0]) }}\n\n",
    "tool_use": "\n{% macro show(m) %}{{ tools[0].name }}{% endmacro %}{{ show(0) }}\n  ",
    "rag": "Never chosen.",
}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    set_template(folder / "tokenizer_config.json", None)
    return folder


def set_template(path, template):
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(settings | {"chat_template": template}))


def in_gguf(folder, named):
    keys = {f"tokenizer.chat_template.{n}".removesuffix(".default"): t for n, t in named.items()}
    metadata = {"tokenizer.chat_template": None, "tokenizer.chat_templates": list(named), **keys}
    return rewrite_gguf(tiny_gguf("qwen2"), folder / "m.gguf", metadata)


@pytest.mark.parametrize("tools", [None, [{"name": "search"}]])
@pytest.mark.parametrize("place", ["files", "list", "object", "gguf"])
def test_named_templates_are_chosen_as_transformers_chooses(place, tools, folder):
    theirs = AutoTokenizer.from_pretrained(folder, chat_template=NAMED)
    if place == "object":
        set_template(folder / "tokenizer_config.json", NAMED)
    else:
        theirs.save_pretrained(folder, save_jinja_files=place == "files")
    ours = open_vocabulary(in_gguf(folder, NAMED) if place == "gguf" else folder).chat_template
    options = {"tools": tools, "tokenize": False}
    expected = theirs.apply_chat_template(MESSAGES, **options)
    assert ("search" if tools else "<Hello>") in expected
    assert theirs.apply_chat_template(MESSAGES, chat_template=ours, **options) == expected


def test_template_for_tools_serves_every_chat_where_there_is_no_default(folder):
    assert open_vocabulary(in_gguf(folder, {"tool_use": "a", "rag": "b"})).chat_template == "a"


def test_templates_that_cannot_be_chosen_are_named(folder, caplog):
    set_template(folder / "tokenizer_config.json", [{"name": "rag", "template": "a"}])
    assert open_vocabulary(folder).chat_template is None
    assert "chat templates ('rag')" in caplog.text


def test_json_file_of_a_text_model_is_the_last_resort(folder):
    set_template(folder / "chat_template.json", "json")
    assert open_vocabulary(folder).chat_template == "json"
    set_template(folder / "tokenizer_config.json", "tokenizer")
    theirs = AutoTokenizer.from_pretrained(folder).chat_template
    assert open_vocabulary(folder).chat_template == theirs == "tokenizer"


def test_processor_prefers_its_own_template_as_in_transformers(folder):
    set_template(folder / "tokenizer_config.json", "tokenizer")
    (folder / "chat_template.jinja").write_text("jinja")
    (folder / "preprocessor_config.json").write_text("{}")
    for name in ("chat_template.json", "processor_config.json"):
        set_template(folder / name, name)
        theirs = Idefics3Processor.get_processor_dict(folder)[0]["chat_template"]
        assert open_vocabulary(folder).chat_template == theirs == name
