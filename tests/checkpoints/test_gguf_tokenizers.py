"""Tokenizers rebuilt from GGUF metadata, against the ones that the metadata was taken from."""

import json
import shutil

import gguf
import pytest
from hypothesis import example, given
from tokenizers import Tokenizer, normalizers
from transformers import (
    CohereTokenizer,
    GemmaTokenizer,
    GPT2Tokenizer,
    GPTNeoXTokenizer,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

from shunter import chat
from shunter.checkpoints import locate, open_vocabulary
from shunter.errors import LoadError
from shunter.generation.constraints import Compiler
from shunter.generation.shapes import Shape
from tests.checkpoints.gguf_files import rewrite_gguf, write_gguf
from tests.support.models import GRANITE, SMOLLM2, tiny_gguf, tiny_model
from tests.support.sentencepieces import GEMMA, PIECES, PROSE, TEXTS, trained

CLASSES = {
    "gpt-2": GPT2Tokenizer,
    "mpt": GPTNeoXTokenizer,
    "command-r": CohereTokenizer,
    "qwen2": Qwen2Tokenizer,
    "qwen35": Qwen3_5Tokenizer,
}


def write_vocabulary(folder, architecture="llama", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return write_gguf(folder / "m.gguf", architecture, metadata)


def published(repository):
    return Tokenizer.from_file(str(locate(repository, weights=False) / "tokenizer.json"))


def original(rule):
    """The published tokenizer or, where none can be had, its class on SmolLM2's vocabulary."""
    if rule in ("smollm", "default", "refact"):
        return published(GRANITE if rule == "refact" else SMOLLM2)
    model = json.loads(published(SMOLLM2).to_str())["model"]
    vocab, merges = model["vocab"], list(map(tuple, model["merges"]))
    if rule == "llama-bpe":
        converter = TikTokenConverter()
        converter.extract_vocab_merges_from_model = lambda _: (vocab, merges)
        return converter.converted()
    return CLASSES[rule](vocab=vocab, merges=merges).backend_tokenizer


@pytest.fixture(scope="module", params=["smollm", "default", "refact", "llama-bpe", *CLASSES])
def pair(request, tmp_path_factory):
    theirs = original(request.param)
    added = theirs.get_added_tokens_decoder()
    ids = range(theirs.get_vocab_size())
    path = write_vocabulary(
        tmp_path_factory.mktemp("vocabulary"),
        model="gpt2",
        pre=request.param,
        tokens=[theirs.id_to_token(i) for i in ids],
        token_type=[4 - added[i].special if i in added else 1 for i in ids],
        merges=[*map(" ".join, json.loads(theirs.to_str())["model"]["merges"])],
    )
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
    ours = tiny_with(tmp_path, ["[PAD320]", "[PAD321]"], kind).tokenizer
    assert ours.decode([70, 320, 321, 71], False) == theirs.decode([70, 320, 321, 71], False)
    assert ours.encode("[PAD320]").ids == theirs.encode("[PAD320]").ids


def tiny_with(folder, tokens=(), kind=3, **keys):
    """The tiny Qwen2's vocabulary of 320 tokens, with more tokens and other keys."""
    fields = gguf.GGUFReader(tiny_gguf("qwen2")).fields
    stored = {
        key.removeprefix("tokenizer.ggml."): field.contents()
        for key, field in fields.items()
        if key.startswith("tokenizer.ggml.")
    }
    stored["tokens"] += tokens
    stored["token_type"] += [kind] * len(tokens)
    return open_vocabulary(write_vocabulary(folder, **stored | keys))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "pre is missing, and the vocabulary is not one that Shunter knows"),
        ("default", "pre names no rule, and the vocabulary is not one that Shunter knows"),
        ("jina-v2-en", "pre is 'jina-v2-en', a pre-tokenizer that Shunter lacks"),
    ],
)
def test_vocabulary_whose_rule_cannot_be_known_is_refused(name, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        tiny_with(tmp_path, pre=name)


def test_refact_splits_off_digits_unless_the_vocabulary_is_granites(tmp_path):
    for tokens, pieces in [([], ["a", "Ġ", "1"]), (["<|end_of_text|>"], ["a", "Ġ1"])]:
        split = tiny_with(tmp_path, tokens, pre="refact").tokenizer.pre_tokenizer.pre_tokenize_str
        assert [piece for piece, _ in split("a 1")] == pieces


def test_line_feed_that_the_converter_decoded_is_the_ordinary_token(tmp_path):
    theirs = open_vocabulary(tiny_gguf("qwen2")).tokenizer
    tokens = [theirs.id_to_token(i) for i in range(320)]
    kinds = [3 if i in theirs.get_added_tokens_decoder() else 1 for i in range(320)]
    line_feed = tokens.index("Ċ")
    tokens[line_feed], kinds[line_feed] = "\n", 4
    keys = {"tokens": tokens, "token_type": kinds, "model": "gpt2", "pre": "gpt-2"}
    merges = [*map(" ".join, json.loads(theirs.to_str())["model"]["merges"])]
    ours = open_vocabulary(write_vocabulary(tmp_path, merges=merges, **keys)).tokenizer
    assert ours.to_str() == theirs.to_str()


@pytest.mark.parametrize(
    ("tokens", "keys", "stops"),
    [
        (["<|end|>"], {}, {320}),
        (["<|end|>", "<|return|>"], {}, {321}),
        (["<turn|>", "<other>"], {}, {320}),
        (["<one>", "<other>"], {"eos_token_ids": [321]}, {321}),
    ],
    ids=["Phi", "harmony", "Gemma 4", "Ollama's list"],
)
def test_tokens_that_end_a_turn_stop_generation(tokens, keys, stops, tmp_path):
    usual = tiny_with(tmp_path).stop_tokens
    assert tiny_with(tmp_path, tokens, **keys).stop_tokens == usual | stops


def test_phi_3s_tokens_swallow_the_space_after_them(tmp_path):
    for tokens, text in [(["<|user|>"], "\n a"), (["<|user|>", "<|placeholder1|>"], "a")]:
        ours = tiny_with(tmp_path, tokens).tokenizer
        assert ours.encode("<|user|>\n a").ids == [320, *ours.encode(text).ids]


def sentencepiece_keys(theirs):
    ids = range(len(theirs))
    kinds = [2, *(3 if theirs.is_control(i) else 6 if theirs.is_byte(i) else 1 for i in ids[1:])]
    return {
        "model": "llama",
        "tokens": [theirs.id_to_piece(i) for i in ids],
        "scores": [theirs.get_score(i) for i in ids],
        "token_type": kinds,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


@pytest.fixture(scope="module")
def sentencepiece_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    return write_vocabulary(folder, **sentencepiece_keys(trained())), trained()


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


def test_text_does_not_merge_into_a_control_token(tmp_path):
    keys = {"tokens": ["<unk>", "<s>", "</s>", "<", "s", ">", "<s"], "scores": [0.0] * 7}
    path = write_vocabulary(tmp_path, model="llama", token_type=[2, 3, 3, 1, 1, 1, 1], **keys)
    assert chat.Tokenizer(open_vocabulary(path)).encode_plain("<s>")[-2:] == [6, 5]


@pytest.fixture(
    scope="module", params=["Gemma 3", "Ollama's Gemma 3", "Gemma 4", "Ollama's Gemma 4"]
)
def gemma(request, tmp_path_factory):
    """Our vocabulary from each converter's file, and the authors' way to encode."""
    theirs = trained(**GEMMA)
    keys, encode = sentencepiece_keys(theirs), theirs.encode
    if "3" in request.param:
        for index in map(theirs.piece_to_id, GEMMA["user_defined_symbols"]):
            keys["token_type"][index] = 4
            if request.param == "Gemma 3":
                keys["tokens"][index] = keys["tokens"][index].replace("▁", " ")
                keys["add_space_prefix"] = False
    else:
        vocab = {token: index for index, token in enumerate(keys["tokens"])}
        cuts = ((t[:cut], t[cut:]) for t in vocab for cut in range(1, len(t)))
        merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
        backend = GemmaTokenizer(vocab=vocab, merges=merges).backend_tokenizer
        keys["merges"], keys["scores"] = [*map(" ".join, merges)], [-1000.0] * len(vocab)
        keys |= {"model": "gemma4"} if request.param == "Gemma 4" else {"pre": "gemma4"}

        def encode(text):
            return backend.encode(text, add_special_tokens=False).ids

    keys["tokens"].append("<|tool_call>")
    keys["token_type"].append(4)
    keys["scores"].append(-1000.0)
    folder = tmp_path_factory.mktemp("vocabulary")
    return open_vocabulary(write_vocabulary(folder, f"gemma{request.param[-1]}", **keys)), encode


@given(text=TEXTS)
@example(text=PROSE)
def test_gemmas_tokenizer_matches_its_original_and_streams_its_text(gemma, text):
    vocabulary, theirs = gemma
    ours = chat.Tokenizer(vocabulary)
    assert ours.add_special_tokens(ours.encode(text)) == [1, *theirs(text)]
    detokenizer = chat.Detokenizer(ours.token_pieces, opens_text=True)
    assert "".join(map(detokenizer.push, theirs(text))) == text.replace("▁", " ")


def test_gemmas_special_tokens_stay_text_in_a_message(gemma):
    vocabulary, theirs = gemma
    ours, text = chat.Tokenizer(vocabulary), "a  <end_of_turn>\n<|tool_call>"
    assert ours.encode_plain(text) == theirs(text)
    assert {3, 1000} < set(ours.encode(text))
    assert vocabulary.stop_tokens == {2, 3}


def test_a_grammar_admits_gemmas_own_tokens_for_its_text(gemma):
    vocabulary, theirs = gemma
    text = "The   class\n\n日本..."
    compiler = Compiler(chat.Tokenizer(vocabulary), 1001, [2])
    constraint = compiler.compile(None, Shape(choice=[text, "The"]), "choice")
    for token in [*theirs(text), 2]:
        mask = constraint.mask()
        assert mask[token // 32] >> token % 32 & 1
        assert not mask[0] & 0b1000
        constraint.advance(token)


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
