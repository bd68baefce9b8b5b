"""Tokenizers rebuilt from GGUF metadata, against the ones that the metadata was taken from."""

import io
import json
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer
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
def sentencepiece_pair(tmp_path_factory):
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
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(theirs))
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [theirs.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [theirs.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": [2, 3, 3, *(6 if theirs.is_byte(i) else 1 for i in ids[3:])],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    path = write_gguf(tmp_path_factory.mktemp("vocabulary") / "m.gguf", "llama", metadata)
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
