"""Tokenizers rebuilt from GGUF metadata, against the ones that the metadata was taken from."""

import io
import json
import shutil
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers
from transformers import GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from shunter.checkpoints import locate, open_vocabulary
from tests.checkpoints.gguf_files import rewrite_gguf, write_gguf
from tests.support.models import GRANITE, SMOLLM2, tiny_gguf, tiny_model

PROSE = topics["specialnames"][:20_000]
PIECES = (
    *("Hello", " world", "I'LL", "don't", "'S", "camelCaseHTTP", "1234567", "3.14", "٣٤", "½"),
    *(" ", "   ", "\t", "\n", "\r\n", " \n\n ", "\xa0", "\u3000", "...", "?!/", "a/b", "\0"),
    *(
        "naïve",
        "e\u0301",
        "हिन्दी",
        "ไทย",
        "日本語",
        "Ωμέγα",
        "👩‍🚀",
        "<|im_start|>",
        "<|tool_call|>",
    ),
)
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=30).map("".join)


def published(repository):
    return Tokenizer.from_file(str(locate(repository, weights=False) / "tokenizer.json"))


def original(rule):
    """The published tokenizer or, where none can be had, its class on SmolLM2's vocabulary."""
    if rule in ("smollm", "refact"):
        return published(SMOLLM2 if rule == "smollm" else GRANITE)
    model = json.loads(published(SMOLLM2).to_str())["model"]
    vocab, merges = model["vocab"], list(map(tuple, model["merges"]))
    if rule == "llama-bpe":
        converter = TikTokenConverter()
        converter.extract_vocab_merges_from_model = lambda _: (vocab, merges)
        return converter.converted()
    kind = {"gpt-2": GPT2Tokenizer, "qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}[rule]
    return kind(vocab=vocab, merges=merges).backend_tokenizer


@pytest.fixture(
    scope="module", params=["smollm", "refact", "gpt-2", "llama-bpe", "qwen2", "qwen35"]
)
def pair(request, tmp_path_factory):
    theirs = original(request.param)
    added = theirs.get_added_tokens_decoder()
    ids = range(theirs.get_vocab_size())
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": request.param,
        "tokenizer.ggml.tokens": [theirs.id_to_token(i) for i in ids],
        "tokenizer.ggml.token_type": [4 - added[i].special if i in added else 1 for i in ids],
        "tokenizer.ggml.merges": [*map(" ".join, json.loads(theirs.to_str())["model"]["merges"])],
    }
    path = write_gguf(tmp_path_factory.mktemp("vocabulary") / "m.gguf", "llama", metadata)
    return open_vocabulary(path).tokenizer, theirs


@given(text=TEXTS)
@example(text=PROSE)
@example(text=" ".join(PIECES))
def test_byte_level_tokenizer_matches_its_original(pair, text):
    ours, theirs = pair
    ids = theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("kind", [5, 4], ids=["unused", "as older converters marked them"])
def test_rows_without_a_token_spell_nothing(kind, tmp_path):
    theirs = open_vocabulary(tiny_model("qwen2")).tokenizer
    fields = gguf.GGUFReader(tiny_gguf("qwen2")).fields
    fillers = {"tokens": ["[PAD320]", "[PAD321]"], "token_type": [kind] * 2}
    metadata = {
        (key := f"tokenizer.ggml.{name}"): fields[key].contents() + more
        for name, more in fillers.items()
    }
    path = rewrite_gguf(tiny_gguf("qwen2"), tmp_path / "m.gguf", metadata)
    ours = open_vocabulary(path).tokenizer
    assert ours.decode([70, 320, 321, 71], False) == theirs.decode([70, 320, 321, 71], False)
    assert ours.encode("[PAD320]").ids == theirs.encode("[PAD320]").ids


@pytest.fixture(scope="module")
def sentencepiece_file(tmp_path_factory):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["[INST]", "[/INST]"],
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(theirs))
    kinds = [2, *(3 if theirs.is_control(i) else 6 if theirs.is_byte(i) else 1 for i in ids[1:])]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [theirs.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [theirs.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    return write_gguf(tmp_path_factory.mktemp("vocabulary") / "m.gguf", "llama", metadata), theirs


@pytest.fixture(scope="module")
def sentencepiece_pair(sentencepiece_file):
    path, theirs = sentencepiece_file
    return open_vocabulary(path), theirs


@given(text=TEXTS)
@example(text=PROSE)
def test_sentencepiece_tokenizer_matches_its_original(sentencepiece_pair, text):
    ours, theirs = sentencepiece_pair
    ids = theirs.encode(text, add_bos=True)
    assert ours.tokenizer.encode(text).ids == ids
    assert ours.tokenizer.decode(ids) == theirs.decode(ids)


def test_special_tokens_are_named_for_the_template(sentencepiece_pair):
    ours, _ = sentencepiece_pair
    assert ours.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert ours.stop_tokens == {2}


@pytest.mark.parametrize("form", ["gguf", "older tokenizer.json"])
@pytest.mark.parametrize(
    ("chat", "parts"),
    [
        (
            "<s>[INST] Call it[/INST] The class</s>[INST]  Why[/INST]",
            [1, 3, "Call it", 4, "The class", 2, 3, " Why", 4],
        ),
        ("<s>[INST] Call it[/INST]The class</s>", [1, 3, "Call it", 4, "The class", 2]),
        ("<s> [Q] a [/Q] b</s> [Q] c [/Q]", [1, "[Q] a [/Q] b", 2, "[Q] c [/Q]"]),
        ("<s>[Q] a [/Q] b </s><s>[Q] c [/Q]", [1, "[Q] a [/Q] b ", 2, 1, "[Q] c [/Q]"]),
    ],
    ids=["Mistral v0.3", "its first template", "Mistral v0.1", "Llama 2"],
)
def test_chat_has_the_tokens_of_its_parts_encoded_alone(
    sentencepiece_pair, form, chat, parts, tmp_path
):
    """That is how Mistral's and Meta's own code builds a prompt."""
    ours, theirs = sentencepiece_pair
    if form != "gguf":
        older = Tokenizer.from_str(ours.tokenizer.to_str())
        older.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        older.normalizer = normalizers.Sequence(steps)
        older.save(str(tmp_path / "tokenizer.json"))
        shutil.copy(tiny_model("llama") / "config.json", tmp_path)
        ours = open_vocabulary(tmp_path)
    runs = [[part] if isinstance(part, int) else theirs.encode(part) for part in parts]
    expected = [token for run in runs for token in run]
    assert ours.tokenizer.encode(chat, add_special_tokens=False).ids == expected


@pytest.mark.parametrize(
    ("keys", "start", "end"),
    [
        ({}, [1], []),
        ({"bos_token_id": None}, [1], []),
        ({"add_bos_token": False}, [], []),
        ({"add_eos_token": True}, [1], [2]),
        ({"add_bos_token": False, "add_eos_token": True}, [], [2]),
    ],
)
def test_file_says_which_tokens_frame_a_prompt(sentencepiece_file, keys, start, end, tmp_path):
    path, theirs = sentencepiece_file
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    ours = open_vocabulary(rewrite_gguf(path, tmp_path / "m.gguf", metadata))
    assert ours.tokenizer.encode("the class").ids == start + theirs.encode("the class") + end
    assert ours.chat_start == (1 if start else None)


@pytest.mark.parametrize(
    ("rule", "adds", "start"),
    [("gpt-2", None, None), ("gpt-2", True, 2), ("llama-bpe", None, 2), ("tekken", False, None)],
)
def test_chat_start_follows_the_rule_unless_the_file_says(rule, adds, start, tmp_path):
    metadata = {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": adds}
    path = rewrite_gguf(tiny_gguf("qwen2"), tmp_path / "m.gguf", metadata)
    assert open_vocabulary(path).chat_start == start
    assert open_vocabulary(tiny_model("qwen2")).chat_start is None
