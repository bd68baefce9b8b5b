from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import StopMatcher


def released(stops, pieces, **options):
    matcher, out = StopMatcher(stops, **options), []
    for piece in pieces:
        out.append(matcher.push(piece))
        if matcher.stopped:
            break
    return [*out, matcher.flush()]


def test_a_stop_string_can_begin_inside_a_token():
    assert released(["own fox"], ["brown", " fox", " jumps"]) == ["br", "", ""]


def test_half_a_stop_string_is_released_once_at_the_end():
    assert released(["own fox"], ["brown", " fo"]) == ["br", "", "own fo"]


def test_nothing_is_delayed_without_a_partial_match():
    assert released(["#" * 100], ["one", " two"]) == ["one", " two", ""]


def test_the_stop_string_can_be_kept():
    assert "".join(released(["fox"], ["a f", "oxes"], keep_stop=True)) == "a fox"


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc")))
def test_the_text_ends_where_the_first_stop_string_is_completed(stops, pieces):
    text = "".join(pieces)
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            text = text[: end - max(map(len, matches))]
            break
    assert "".join(released(stops, pieces)) == text
