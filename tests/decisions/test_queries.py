"""Whatever a query holds, it gets an answer or a rejection."""

import asyncio
import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.decisions import DocumentError, Rejection, parse_document
from shunter.decisions.words import CJK, find_words
from tests.decisions.vela import PACKAGES, cases, deciding, query

FRAGMENTS = ["a", "Bc", "7", "é", "ſ", "漢", "\u3000", " ", "\n", "www.", "HTTP://", "x.org", "[Q]"]
texts = st.lists(st.sampled_from([*FRAGMENTS, *"@.-_+%,)”「{"]), max_size=12).map("".join)
keys = texts | st.sampled_from(["request", "Answer", "source", "true", "type", "over", "head"])
values = st.recursive(
    keys | st.sampled_from([None, True, 0, 0.5, -1, 10**30, "span", "set", "broad"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module", params=PACKAGES)
def served(request):
    with deciding(request.param, threads=1) as (decider, _):
        yield request.param, decider


def containers(value):
    if isinstance(value, dict) and value:
        yield value
        for child in value.values():
            yield from containers(child)


@settings(max_examples=150)
@given(data=st.data())
def test_any_change_to_a_query_is_answered_or_rejected(served, data):
    member, decider = served
    body = cases(member)["five-kinds-three-parts"]["request"]
    holder = data.draw(st.sampled_from(list(containers(body))))
    holder[data.draw(st.sampled_from(list(holder)) | keys)] = data.draw(values)
    with suppress(Rejection):
        reply = asyncio.run(decider.decide(body)).reply
        json.dumps(reply, allow_nan=False)
        kinds = {id_: question["type"] for id_, question in body["questions"].items()}
        assert all(id_ in reply["sets" if k == "set" else "answers"] for id_, k in kinds.items())


@given(first=texts, second=texts)
def test_spans_are_ordered_slices_of_their_field(served, first, second):
    member, decider = served
    question = {"type": "span", "criteria": {"a": None, "b": None}, "over": "y", "threshold": 0.1}
    reply, _ = asyncio.run(decider.decide(query(member, {"x": first, "y": second}, q=question)))
    end = 0
    for span in reply["spans"]["q"]:
        assert end <= span["start"] < span["end"]
        assert span["text"] == second[span["start"] : span["end"]] == span["text"].strip()
        end = span["end"]


@pytest.mark.parametrize(
    ("state", "question", "complaint"),
    [
        ('{"a": NaN}', {"type": "noul"}, "non-finite"),
        ('{"a": "\\ud800"}', {"type": "noul"}, "UTF-8"),
        ('{"a":' * 5000, {"type": "noul"}, "nested more than 100 deep"),
        (
            {"request": "a", "answer": "b"},
            {"type": "span", "criteria": {"a": None}, "over": ["request", "answer"]},
            "a single part",
        ),
    ],
    ids=["nan", "surrogate", "deep", "span-over-two-parts"],
)
def test_input_with_no_answer_in_the_original_is_rejected(served, state, question, complaint):
    member, decider = served
    with pytest.raises(Rejection, match=complaint):
        decider.prepare(query(member, state, q=question))


@pytest.mark.parametrize("name", ["it's", 'a "b"', "back\\slash", "tab\t", "\u200b"])
def test_a_name_is_quoted_as_it_was_sent(served, name):
    member, decider = served
    with pytest.raises(Rejection) as refusal:
        decider.prepare(query(member, {"o'k": "a"}, q={"type": "noul", "over": name}))
    known = """(fields: ["o'k"], parts: ['context'])"""
    assert str(refusal.value) == f"'{name}' is not a field of the state {known}"


@given(st.binary(max_size=20) | values.map(json.dumps).map(str.encode), st.integers(0, 40))
def test_any_bytes_are_a_document_or_a_document_error(body, cut):
    for candidate in (body, body[:cut]):
        with suppress(DocumentError):
            assert parse_document(candidate) == json.loads(candidate)


def test_a_byte_order_mark_changes_nothing():
    assert parse_document('{"state": "é"}'.encode("utf-8-sig")) == {"state": "é"}


TRAILING = re.escape(".,;:!?)]}>\"'”’»")
WORD_RULES = re.compile(
    rf"(?:https?://|www\.)(?:[^\s{CJK}]*[^\s{CJK}{TRAILING}]|[^\s{CJK}])"
    r"|[a-z0-9._%+-]+@[a-z0-9.-]+\.[a-z]{2,}|@[a-z0-9_]+"
    rf"|[{CJK}]|[^\W{CJK}]+(?:-[^\W{CJK}]+)*|\S",
    re.IGNORECASE,
)


@settings(max_examples=500)
@given(texts)
def test_words_are_those_of_the_plain_but_quadratic_pattern(text):
    assert list(find_words(text)) == [match.span() for match in WORD_RULES.finditer(text)]
