"""How the rules split text. `python -m benchmarks.published` holds them all to llama.cpp."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from shunter.chat import Tokenizer
from shunter.checkpoints import Vocabulary, bpe
from shunter.checkpoints.pre_tokenizers import RULES, TO_BYTES
from tests.support.sentencepieces import PIECES

BYTES = {symbol: index for index, symbol in enumerate(sorted(TO_BYTES.alphabet()))}


def built(rule, merges=()):
    merged = {left + right: 256 + rank for rank, (left, right) in enumerate(merges)}
    return bpe.byte_level("test", BYTES | merged, list(merges), rule)


def test_every_rule_keeps_all_of_a_text():
    text = "".join(PIECES)
    for rule in set(RULES.values()):
        tokenizer = built(rule)
        normal = rule.normalizer.normalize_str(text) if rule.normalizer else text
        assert tokenizer.decode(tokenizer.encode(text).ids) == normal


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("falcon3", ["a", "+=", "b", " ", "1", "2", "3"]),
        ("falcon", ["a", "+=", "b", " ", "123", "45"]),
        ("pixtral", ["camel", "Case", " ", "1", "2"]),
        ("laguna", ["a", ";", "\n", "b", "\r\n\r\n", "c"]),
        ("deepseek-llm", [" h", "é", "llo", " ", "1", "2"]),
        ("deepseek-v3", ["x", ".get", "(", "123", "4", ")", "日本", "ok"]),
        ("kimi-k2", ["中文", "Mixed", "Case's", "字"]),
        ("tiny_aya", ["1", "234", "567", " ", "123", "4", "x"]),
        ("afmoe", ["12", "345", "x"]),
        ("superbpe", ["by the way ", "1", "234"]),
        ("exaone-moe", ["two words", ",", " more"]),
        ("viking", ["a-b", ",", " c", "1", "2"]),
    ],
)
def test_rule_splits_where_its_authors_do(name, pieces):
    tokenizer = built(RULES[name])
    split = tokenizer.pre_tokenizer.pre_tokenize_str("".join(pieces))
    assert [tokenizer.decoder.decode([piece]) for piece, _ in split] == pieces


@given(text=st.text("12٣½x _", max_size=24))
def test_thousands_are_grouped_as_by_coheres_quadratic_pattern(text):
    ours, theirs = RULES["tiny_aya"].steps[0], r"\d{1,3}(?=(?:\d{3})*\b)"
    splits = [Split(Regex(each), "isolated").pre_tokenize_str(text) for each in (ours, theirs)]
    assert splits[0] == splits[1]


@pytest.mark.parametrize("length", [40_000, 40_001, 40_002])
def test_long_number_keeps_the_groups_that_are_counted_from_its_end(length):
    theirs = built(RULES["tiny_aya"], [("1", "1"), ("11", "1")])
    text = f"a {'1' * length} b"
    assert Tokenizer(Vocabulary(theirs)).encode(text) == theirs.encode(text).ids
