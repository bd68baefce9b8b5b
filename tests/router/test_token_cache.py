"""Tokenising part by part must give what the library gives for the whole text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from shunter.checkpoints import Vocabulary
from shunter.router.routing.token_cache import CachingTokenizer
from tests.support.server import TINY

SPECIAL = ["<|a|>", "<|a|>b", "[left]", "[right]", "<x<y>", "<y>"]


def byte_level():
    return Tokenizer.from_file(str(TINY / "tokenizer.json"))


def sentence_piece():
    """It marks a text's first word, and no word after a special token."""
    pieces = ["?", "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def pair(request):
    tokenizer = request.param()
    tokenizer.add_special_tokens(
        [AddedToken(s, lstrip=s == "[left]", rstrip=s == "[right]", special=True) for s in SPECIAL]
    )
    return tokenizer, CachingTokenizer(Vocabulary(tokenizer))


@given(st.lists(st.sampled_from([*SPECIAL, "a", "b", " ", "\n", "<x", "the"]), max_size=30))
def test_any_mix_of_text_and_special_tokens_gets_the_librarys_ids(pair, pieces):
    tokenizer, caching = pair
    expected = tokenizer.encode(text := "".join(pieces), add_special_tokens=False).ids
    assert caching.encode(text) == caching.encode(text) == expected


def test_a_part_that_was_read_only_to_a_limit_is_not_remembered(pair):
    tokenizer, caching = pair
    text = "<y>" + "a b " * 20_000
    assert 10 < len(caching.encode(text, limit=10)) < 20_000
    assert caching.encode(text) == tokenizer.encode(text, add_special_tokens=False).ids
