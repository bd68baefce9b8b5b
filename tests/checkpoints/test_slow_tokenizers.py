"""Folders with no `tokenizer.json`, against the sentencepiece library and transformers."""

import json
import shutil

import pytest
from hypothesis import example, given
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from shunter import chat
from shunter.checkpoints import locate, open_checkpoint, open_vocabulary
from shunter.errors import LoadError
from tests.support.models import SMOLLM2, tiny_model
from tests.support.sentencepieces import GEMMA, PROSE, TEXTS, trained


def write(path, values):
    path.write_text(json.dumps(values))


def model_folder(folder, **settings):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_model("llama") / name, folder)
    write(folder / "tokenizer_config.json", settings)
    return folder


def with_sentencepiece(folder, theirs, **settings):
    (folder / "tokenizer.model").write_bytes(theirs.serialized_model_proto())
    return model_folder(folder, **settings)


def with_merges(folder, source=None, **settings):
    source = source or tiny_model("llama")
    Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(folder))
    return model_folder(folder, **settings)


@pytest.fixture(
    scope="module",
    params=[
        {},
        GEMMA,
        {"remove_extra_whitespaces": True},
        {"remove_extra_whitespaces": True, "add_dummy_prefix": False},
        {"byte_fallback": False},
    ],
    ids=["Llama", "Gemma", "OpenLLaMA", "collapsing with no prefix", "no bytes"],
)
def sentencepiece_pair(request, tmp_path_factory):
    theirs = trained(**request.param)
    folder = with_sentencepiece(tmp_path_factory.mktemp("model"), theirs)
    return chat.Tokenizer(open_vocabulary(folder)), theirs


@given(text=TEXTS)
@example(text=PROSE)
@example(text="  <s> a  [INST]  ")
def test_tokenizer_model_matches_the_sentencepiece_library(sentencepiece_pair, text):
    ours, theirs = sentencepiece_pair
    ids = theirs.encode(text)
    assert ours.add_special_tokens(ours.encode_plain(text)) == [1, *ids]
    if theirs.unk_id() not in ids:
        detokenizer = chat.Detokenizer(ours.token_pieces, opens_text=True)
        assert "".join(map(detokenizer.push, ids)) == theirs.decode(ids)


def test_user_defined_piece_is_followed_by_no_space(tmp_path):
    theirs = trained(user_defined_symbols=("\n",))
    ours = open_vocabulary(with_sentencepiece(tmp_path, theirs)).tokenizer
    assert ours.encode("the\nclass").ids == theirs.encode("the\nclass", add_bos=True)


@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": False, "add_bos_token": True},
        {"legacy": True, "add_bos_token": False, "add_eos_token": True},
        {"add_prefix_space": False, "add_bos_token": True},
    ],
    ids=str,
)
def test_settings_and_added_tokens_apply_as_in_transformers(settings, listed_in, tmp_path):
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|im_end|>"}
    if listed_in == "added_tokens.json":
        write(tmp_path / listed_in, {"<think>": 1001, "<|im_end|>": 1000})
    else:
        settings["added_tokens_decoder"] = {
            "1000": {"content": "<|im_end|>", "special": True, "normalized": False},
            "1001": {"content": "<think>", "special": False, "rstrip": True},
        }
    folder = with_sentencepiece(tmp_path, trained(), **settings)
    ours, theirs = open_vocabulary(folder), AutoTokenizer.from_pretrained(folder)
    text = "the class<|im_end|>of<s> an<think> object"
    ids = theirs.encode(text)
    assert ours.tokenizer.encode(text).ids == ids and {1, 1000, 1001} < set(ids)
    assert ours.tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.special_tokens.items() >= {("bos_token", "<s>"), ("eos_token", "<|im_end|>")}
    assert 1000 in ours.stop_tokens


@pytest.fixture(
    scope="module",
    params=["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer"],
)
def byte_level_pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    special = {"additional_special_tokens": ["<|im_start|>"], "pad_token": "<|endoftext|>"}
    write(folder / "special_tokens_map.json", special)
    write(folder / "added_tokens.json", {"<|tool_call|>": 49152})
    with_merges(folder, locate(SMOLLM2, weights=False), tokenizer_class=request.param)
    return open_vocabulary(folder), AutoTokenizer.from_pretrained(folder)


@given(text=TEXTS)
@example(text=PROSE)
@example(text="a<|endoftext|> <|im_start|><|tool_call|>e\u0301")
def test_vocabulary_and_merges_match_transformers(byte_level_pair, text):
    ours, theirs = byte_level_pair
    ids = theirs.encode(text)
    assert ours.tokenizer.encode(text).ids == ids
    assert ours.tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.special_tokens.get("bos_token") == theirs.bos_token
    assert theirs.eos_token_id in ours.stop_tokens


def test_published_merges_need_no_class(tmp_path):
    source = locate(SMOLLM2, weights=False)
    ours = open_vocabulary(with_merges(tmp_path, source)).tokenizer
    assert ours.encode(PROSE).ids == open_vocabulary(source).tokenizer.encode(PROSE).ids


def test_merges_saved_on_windows_work_like_clean_ones(tmp_path):
    folder = with_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    expected, path = open_vocabulary(folder).tokenizer.to_str(), folder / "merges.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert open_vocabulary(folder).tokenizer.to_str() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram", "vocab_size": 500}, "is a UNIGRAM model, not BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalises text by the rule 'nmt_nfkc'"),
        ({"treat_whitespace_as_suffix": True}, "puts spaces at the ends of words"),
    ],
)
def test_model_that_would_be_read_wrongly_is_refused(options, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        open_vocabulary(with_sentencepiece(tmp_path, trained(**options)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"", "is damaged, or is not a SentencePiece model"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "is not a SentencePiece model"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.model", None, "tokenizer.json is missing, and so are tokenizer.model and"),
        ("tokenizer_config.json", b'{"tokenizer_class": "T5Tokenizer"}', 'is "T5Tokenizer"'),
        ("added_tokens.json", b'{"<a>": 7}', "added_tokens.json: 7 is '<a>', which cannot"),
        ("added_tokens.json", b'{"<a>": "7"}', "added_tokens.json: <a> must be an integer"),
        ("vocab.json", b'{"a": -1}', "vocab.json must map tokens to ids"),
        ("merges.txt", b"no such", "with merges.txt, has an invalid tokenizer"),
        ("merges.txt", None, "merges.txt is missing"),
    ],
)
def test_damaged_or_missing_file_is_named(name, content, message, tmp_path):
    if name in ("vocab.json", "merges.txt"):
        with_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    else:
        with_sentencepiece(tmp_path, trained())
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        open_vocabulary(tmp_path)


def test_merges_may_end_in_spaces(tmp_path):
    folder = with_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    clean, merges = open_vocabulary(folder).tokenizer.to_str(), folder / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b" \n") + b" ")
    assert open_vocabulary(folder).tokenizer.to_str() == clean


def test_merge_that_is_longer_than_any_token_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "0")
    folder = model_folder(tmp_path, tokenizer_class="GPT2Tokenizer")
    write(folder / "vocab.json", {"a": 0})
    (folder / "merges.txt").write_text("a a")
    with pytest.raises(LoadError, match="has an invalid tokenizer"):
        open_vocabulary(folder)
    write(folder / "tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": ["a a"]}})
    with pytest.raises(LoadError, match="is not a valid tokenizer"):
        open_vocabulary(folder)


def test_special_token_without_an_id_is_reported(tmp_path, caplog):
    open_vocabulary(with_sentencepiece(tmp_path, trained(), additional_special_tokens=["<|x|>"]))
    assert "'<|x|>' is plain text" in caplog.text


def test_unknown_merges_need_a_class(tmp_path):
    with pytest.raises(LoadError, match="tokenizer_class is missing"):
        open_vocabulary(with_merges(tmp_path))


@pytest.mark.parametrize(
    ("tokenizer_class", "names"),
    [
        ("LlamaTokenizer", {"tokenizer.model", "added_tokens.json"}),
        ("Qwen2Tokenizer", {"vocab.json", "merges.txt", "added_tokens.json"}),
        ("Qwen2Tokenizer", {"tokenizer.json"}),
    ],
)
def test_only_the_files_that_are_read_are_fetched_and_pinned(tokenizer_class, names, hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    with_sentencepiece(with_merges(folder), trained(), tokenizer_class=tokenizer_class)
    write(folder / "added_tokens.json", {})
    if "tokenizer.json" in names:
        shutil.copy(tiny_model("llama") / "tokenizer.json", folder)
    hub.publish("owner/model", folder)
    names = names | {"config.json", "tokenizer_config.json"}
    expected = open_vocabulary(folder).tokenizer.encode(PROSE).ids
    assert open_vocabulary("owner/model").tokenizer.encode(PROSE).ids == expected
    assert hub.downloads == names
    for source in ("owner/model", folder):
        assert {path.name for path in open_checkpoint(source).files} == {
            *names,
            "model.safetensors",
        }
