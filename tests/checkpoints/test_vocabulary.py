"""The small files beside the weights."""

import json
import shutil

import pytest
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, AutoTokenizer

from shunter.checkpoints import open_checkpoint, open_vocabulary
from shunter.checkpoints.pre_tokenizers import RULES
from shunter.errors import LoadError
from shunter.models import build_model
from tests.support.models import CONFIGS, DATA, tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def write(path, **values):
    path.write_text(json.dumps(values))


def test_files_saved_on_windows_work_like_clean_ones(tmp_path):
    clean = DATA / "token-routed" / "tiny-tr-hash"
    folder = shutil.copytree(clean, tmp_path / "model")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    ours, expected = open_vocabulary(folder), open_vocabulary(clean)
    assert ours.chat_template == (clean / "chat_template.jinja").read_text()
    assert ours.tokenizer.to_str() == expected.tokenizer.to_str()
    assert ours.special_tokens == expected.special_tokens
    assert open_checkpoint(folder).config == open_checkpoint(clean).config


def test_template_file_wins_over_the_default_of_a_list(folder):
    named = [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]
    write(folder / "tokenizer_config.json", chat_template=named)
    assert open_vocabulary(folder).chat_template == "b"
    (folder / "template.jinja").write_text("c")
    assert open_vocabulary(folder).chat_template == "c"


def test_stop_tokens_join_the_tokenizer_and_the_generation_config(folder):
    write(folder / "generation_config.json", eos_token_id=[7, 9])
    write(folder / "tokenizer_config.json", eos_token={"content": "<pad>"})
    assert open_vocabulary(folder).stop_tokens == {1, 7, 9}


def test_config_names_the_stop_token_when_nothing_else_does(folder):
    (folder / "tokenizer_config.json").unlink()
    assert open_vocabulary(folder).stop_tokens == {0}


def test_stored_padding_and_truncation_are_ignored(folder):
    tokenizer = open_vocabulary(folder).tokenizer
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(open_vocabulary(folder).tokenizer.encode("12345").ids) == 5


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"temperature": 0.6, "top_k": 20, "eos_token_id": 0}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "max_new_tokens": 9}, {"temperature": 0, "max_tokens": 9}),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(folder, generation, defaults):
    write(folder / "generation_config.json", **generation)
    assert build_model(open_checkpoint(folder)).task.sampling == defaults


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"{}", "tokenizer.json is not a valid tokenizer"),
        ("config.json", b"[]", "config.json does not hold a JSON object"),
        ("config.json", b"[" * 100_000, "config.json is not valid JSON"),
        ("chat_template.jinja", b"\xff\xfe", "chat_template.jinja is not UTF-8"),
    ],
    ids=["tokenizer", "array", "nesting", "utf-16"],
)
def test_damaged_document_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        open_checkpoint(folder).vocabulary()


def test_config_adds_its_stop_tokens_where_generation_has_no_file(folder):
    write(folder / "config.json", **CONFIGS["llama"] | {"eos_token_id": [7, 9]})
    theirs = AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
    assert open_vocabulary(folder).stop_tokens == {0, *theirs} == {0, 7, 9}
    write(folder / "generation_config.json", eos_token_id=5)
    assert open_vocabulary(folder).stop_tokens == {0, 5}


def test_tokens_listed_only_in_the_tokenizers_config_are_added(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    listed = {
        "321": {"content": "<|end|>", "special": True, "normalized": False},
        "320": {"content": "<think>", "special": False, "rstrip": True},
    }
    write(folder / "tokenizer_config.json", **settings, added_tokens_decoder=listed)
    text, ours = "a <think> b<|end|>", open_vocabulary(folder).tokenizer
    theirs = AutoTokenizer.from_pretrained(folder)
    ids = theirs.encode(text)
    assert ours.encode(text).ids == ids and {320, 321} < set(ids)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)

    write(folder / "tokenizer_config.json", added_tokens_decoder={"5": listed["320"]})
    with pytest.raises(LoadError, match=r"added_tokens_decoder\.5 is '<think>', which cannot"):
        open_vocabulary(folder)


def test_start_token_is_not_taken_for_a_stop_token(folder):
    write(folder / "config.json", **CONFIGS["llama"] | {"eos_token_id": 2})
    assert open_vocabulary(folder).stop_tokens == {0}


def test_advice_on_decoding_that_is_not_applied_is_named(folder, caplog):
    write(folder / "generation_config.json", num_beams=1, no_repeat_ngram_size=3)
    build_model(open_checkpoint(folder))
    assert caplog.messages == [
        "generation_config.json: no_repeat_ngram_size is not applied to requests"
    ]


@pytest.mark.parametrize(("last", "pieces"), [("<SPECIAL_999>", 4), ("<other>", 2)])
def test_tekken_converted_with_another_rule_gets_its_own(folder, last, pieces):
    tokens = [f"<SPECIAL_{n}>" for n in range(999)] + [last]
    tokens[3] = "[INST]"
    tokenizer = Tokenizer(BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = RULES["llama-bpe"].pre_tokenizer
    tokenizer.save(str(folder / "tokenizer.json"))
    split = open_vocabulary(folder).tokenizer.pre_tokenizer.pre_tokenize_str
    assert len(split("camelCase12")) == pieces
