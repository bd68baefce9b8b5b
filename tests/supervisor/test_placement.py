"""The arithmetic of memory and cores."""

from hypothesis import given
from hypothesis import strategies as st

from shunter.backends.limits import Demand
from shunter.supervisor.placement import allowance, place, thread_shares

CHAT = Demand(least=2600, whole=3200, most=40_000)
EMBEDDER = Demand(320, 320, 320)
MIXTURE = Demand(least=2000, whole=20_000, most=24_000)

demands = st.lists(st.integers(1, 5000), min_size=3, max_size=3).map(lambda n: Demand(*sorted(n)))
sizes = st.lists(st.integers(1, 100), max_size=6)


def allowances(models, budget, shared=False):
    return [
        allowance(own, models[:index] + models[index + 1 :], budget, shared=shared)
        for index, own in enumerate(models)
    ]


def test_a_chat_model_gets_what_its_small_neighbours_leave():
    assert allowances([CHAT, EMBEDDER, EMBEDDER], 8000) == [7360, 320, 320]


def test_other_programs_keep_half_of_what_is_spare_in_memory_that_was_merely_free():
    assert allowances([CHAT, EMBEDDER], 8000, shared=True) == [3200 + (8000 - 3520) // 2, 320]


def test_two_models_with_long_windows_fit_side_by_side():
    assert allowances([CHAT, CHAT], 8000) == [4000, 4000]


def test_models_that_must_take_turns_each_get_the_whole_budget():
    assert allowances([CHAT, CHAT], 6000) == [6000, 6000]


def test_a_model_that_streams_leaves_room_only_for_small_neighbours():
    assert allowances([MIXTURE, CHAT, EMBEDDER], 8000)[0] == 7680


@given(st.lists(demands, min_size=1, max_size=5), st.integers(1, 20_000), st.booleans())
def test_models_that_could_fit_together_are_given_sizes_that_do(models, budget, shared):
    given = allowances(models, budget, shared)
    for own, size in zip(models, given, strict=True):
        if own.least <= budget:
            assert (
                (own.whole if own.whole <= budget else own.least) <= size <= min(own.most, budget)
            )
    if sum(own.whole for own in models) <= budget:
        assert sum(given) <= budget + len(models) ** 2  # Shares are rounded.


def test_nothing_is_unloaded_while_there_is_room():
    assert place(10, {"a": 4}, ["a"], {"b": 6}) == ([], ["b"])


def test_the_first_to_be_given_up_makes_way_and_must_be_gone_before_the_start():
    assert place(10, {"a": 4, "b": 4}, ["b", "a"], {"c": 5}) == (["b"], [])
    assert place(10, {"a": 4, "b": 4}, ["a"], {"c": 5}) == ([], [])
    assert place(10, {"a": 4}, ["a"], {"c": 5}) == ([], ["c"])


def test_a_small_model_stays_if_a_large_one_has_to_go_anyway():
    assert place(10, {"small": 1, "large": 8}, ["small", "large"], {"c": 8}) == (["large"], [])


def test_a_later_arrival_starts_first_only_in_memory_that_the_earlier_does_not_need():
    assert place(10, {"a": 8}, ["a"], {"b": 8, "small": 2}) == (["a"], ["small"])
    assert place(10, {"a": 8}, ["a"], {"b": 9, "small": 2}) == (["a"], [])


def test_a_model_that_has_made_way_does_not_come_back_into_the_room_that_it_left():
    assert place(10, {"b": 3, "c": 4}, ["b", "c"], {"large": 6, "a": 3}) == (["b", "c"], [])


def test_a_model_does_not_start_beside_its_own_last_process():
    assert place(10, {"a": 2}, [], {"a": 2}) == ([], [])


@given(sizes, st.integers(0, 6), sizes)
def test_every_waiting_model_starts_in_the_end_and_never_beyond_the_budget(loaded, stopping, asked):
    budget = max(100, sum(loaded))
    held = dict(enumerate(loaded))
    wanted = dict(enumerate(asked, len(loaded)))
    leaving = list(held)[:stopping]
    for _ in range(2 * len(wanted) + 1):
        evicted, started = place(budget, held, [n for n in held if n not in leaving], wanted)
        held |= {model: wanted.pop(model) for model in started}
        assert sum(held.values()) <= budget
        held = {model: size for model, size in held.items() if model not in (*leaving, *evicted)}
        leaving = []
    assert not wanted


def test_busy_models_divide_the_threads_and_each_has_at_least_one():
    assert thread_shares(8, 1) == [0]
    assert thread_shares(8, 3) == [2, 3, 3]
    assert thread_shares(2, 3) == [1, 1, 1]
