import random
import string

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from shunter.chat import Detokenizer, Tokenizer
from shunter.chat.tokenizer import MAX_UNBROKEN
from shunter.checkpoints import Vocabulary
from shunter.errors import RequestError
from tests.support.text import prose, sentencepiece_vocabulary


@pytest.fixture(scope="module", params=["tiny", "smol", "legacy sentencepiece", "sentencepiece"])
def vocabulary(request):
    if "sentencepiece" in request.param:
        return sentencepiece_vocabulary(legacy="legacy" in request.param)
    return request.getfixturevalue(f"{request.param}_vocabulary")


@pytest.fixture(scope="module")
def ours(vocabulary):
    return Tokenizer(vocabulary)


@pytest.fixture(scope="module")
def blind_to_special_tokens(vocabulary):
    tokenizer = tokenizers.Tokenizer.from_str(vocabulary.tokenizer.to_str())
    tokenizer.encode_special_tokens = True
    return tokenizer


def streamed(ours, tokens, **options):
    detokenizer = Detokenizer(ours.token_pieces, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_tokens_and_their_text_are_the_references(tiny, expected):
    for case in expected["tokenizer"]:
        assert tiny.tokenizer.encode(case["text"]) == case["ids"]
        assert "".join(streamed(tiny.tokenizer, case["ids"])) == case["decoded"]
    for case in expected["cases"].values():
        assert "".join(streamed(tiny.tokenizer, case["greedy_ids"])) == case["greedy_text"]


def test_long_text_is_encoded_as_if_whole(vocabulary, ours):
    rng = random.Random(0)
    joints = [" ", "\n\n", "   ", "</s>", "<|im_end|>\n", " 1234567 ", "日本語。", "e\u0301 "]
    text = "".join(prose(rng, 3) + rng.choice(joints) for _ in range(5000))
    whole = vocabulary.tokenizer.encode(text)
    assert ours.add_special_tokens(ours.encode(text)) == whole.ids
    assert 100 < len(ours.encode(text, limit=100)) < len(whole.ids) / 4


@pytest.mark.parametrize(
    "parts",
    [
        string.ascii_lowercase,
        "a",
        ["ha"],
        "=",
        string.digits,
        "日本語é😀",
        ["the", "in", "+", "\t"],
    ],
    ids=repr,
)
def test_a_long_word_is_encoded_in_pieces_as_if_whole(vocabulary, ours, parts):
    word = "".join(random.Random(0).choices(parts, k=70_000))[:70_000]
    text = f"One {word}, and another."
    whole = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
    assert ours.encode(text) == whole
    assert len(ours.encode(text, limit=100)) < len(whole) / 3


def test_a_run_of_digits_keeps_its_groups_and_one_of_spaces_its_ends():
    """Both are split as Llama 3 splits them: by where the run begins, or by where it ends."""
    merges = [("1", "1"), ("11", "1"), ("\n", " "), (" ", " ")]
    entries = ["x", "1", " ", "\n", *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({entry: i for i, entry in enumerate(entries)}, merges)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}|\s*\n+|\s+"), "isolated")
    for text in ("x" + "1" * 70_000, "xx" + "1" * 70_000, "x\n" + " " * 70_000 + "\nx"):
        assert Tokenizer(Vocabulary(tokenizer)).encode(text) == tokenizer.encode(text).ids


class Metered:
    """A tokenizer that notes the length of each text that it reads."""

    def __init__(self, tokenizer):
        self.tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self.tokenizer.encode_batch_fast(texts, **options)


def unigram(normalizer=None):
    entries = [(entry, -1.0) for entry in ("<unk>", "a", "aa", " ", "\n", "=", "\u0301")]
    tokenizer = tokenizers.Tokenizer(models.Unigram(entries, unk_id=0))
    tokenizer.normalizer = normalizer
    return tokenizer


@pytest.mark.parametrize("unit", [" ", "\n", " \n", "a", "=", "\u0301"], ids=ascii)
def test_the_work_of_finding_text_too_long_does_not_grow_with_it(vocabulary, unit):
    for tokenizer in (Metered(vocabulary.tokenizer), Metered(unigram(normalizers.NFC()))):
        assert len(Tokenizer(Vocabulary(tokenizer)).encode(unit * (8 << 20), limit=100)) > 100
        assert sum(tokenizer.lengths) < 100_000


@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_a_run_that_cannot_be_cut_is_refused_before_it_is_read(smol_vocabulary, limit):
    for tokenizer, unit in ((Metered(smol_vocabulary.tokenizer), " "), (Metered(unigram()), "a")):
        with pytest.raises(RequestError, match="over 262,144 characters in a row"):
            Tokenizer(Vocabulary(tokenizer)).encode(unit * (16 << 20), limit=limit)
        assert sum(tokenizer.lengths) <= (MAX_UNBROKEN if limit else 0)


def test_runs_within_the_limit_are_read_one_at_a_time(smol_vocabulary):
    text, tokenizer = (" " * 40_000 + "a word") * 8, Metered(smol_vocabulary.tokenizer)
    whole = smol_vocabulary.tokenizer.encode(text).ids
    ours = Tokenizer(Vocabulary(tokenizer))
    assert ours.encode(text) == whole == ours.encode(text, limit=len(whole))
    assert max(tokenizer.lengths) < 50_000


def test_text_that_shrinks_is_not_taken_for_too_long():
    swallowing = unigram()
    swallowing.add_special_tokens([AddedToken("<end>", rstrip=True)])
    squeezing = unigram(normalizers.Replace(Regex(" +"), " "))
    for tokenizer, text in [
        (swallowing, "<end>" + " " * 70_000 + "a"),
        (squeezing, "a" + " " * 70_000 + "a"),
        (unigram(normalizers.StripAccents()), "a" + "\u0301" * 70_000),
        (unigram(), "語" * 70_000),
    ]:
        whole = tokenizer.encode(text).ids
        assert len(whole) <= 3
        assert Tokenizer(Vocabulary(tokenizer)).encode(text, limit=3) == whole


@given(st.lists(st.sampled_from(["<s>", "</s>", "<|im_end|>", "<", "<|", "s>", " the", "\n", "é"])))
def test_escaped_special_tokens_are_plain_text(ours, blind_to_special_tokens, pieces):
    text = "".join(pieces)
    plain = blind_to_special_tokens.encode(text, add_special_tokens=False).ids
    assert ours.encode_plain(text) == plain
    assert not ours.token_pieces.special.keys() & plain


@given(st.text())
def test_streamed_text_is_the_librarys_decoding(vocabulary, ours, text):
    tokens = ours.encode(text)
    assert "".join(streamed(ours, tokens, opens_text=True)) == vocabulary.tokenizer.decode(tokens)


@given(st.lists(st.integers(0, 600)))
def test_broken_characters_are_replaced_as_the_library_does(tiny, tiny_vocabulary, tokens):
    assert "".join(streamed(tiny.tokenizer, tokens)) == tiny_vocabulary.tokenizer.decode(tokens)


def test_a_character_over_several_tokens_arrives_whole(tiny):
    assert streamed(tiny.tokenizer, tiny.tokenizer.encode("😀")) == ["", "", "", "😀", ""]


def test_a_continuation_keeps_its_leading_space():
    ours = Tokenizer(sentencepiece_vocabulary(legacy=False))
    assert "".join(streamed(ours, ours.encode("the end"))) == " the end"


def test_characters_outside_the_vocabulary_are_dropped_and_counted():
    tokenizer = tokenizers.Tokenizer(models.BPE({"a": 0, " ": 1, "?": 2}, [], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    ours = Tokenizer(Vocabulary(tokenizer, dropped_from=2))
    assert ours.encode("Aa é1a") == [0, 1, 0]
    assert ours.count_dropped("Aa é1a") == 3
    assert "".join(streamed(ours, [0, 1, 0])) == "a a"


def test_special_tokens_stay_text_however_long_or_alike_they_are():
    vocabulary = sentencepiece_vocabulary(legacy=False)
    spellings = ["<u1>", "<u1>>", "<u12>", "[" + "x" * 2000]
    plain = [vocabulary.tokenizer.encode(text, add_special_tokens=False).ids for text in spellings]
    vocabulary.tokenizer.add_special_tokens(spellings)
    ours = Tokenizer(vocabulary)
    assert list(map(ours.encode_plain, spellings)) == plain
    assert ours.escape("<u2> <u1") == "<u2> <u1"
