"""Decisions, on simulated back ends."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shunter.engine.hashing import prompt_hashes
from shunter.router.routing import index
from shunter.router.routing.backend import Backend, InFlightRequest
from shunter.router.routing.index import CacheView, PrefixIndex
from shunter.router.routing.policies import choose
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import HashedPrompt, Keyspace
from shunter.router.settings import Logic, Routing


def pool_of(count):
    pool = BackendPool("wagon")
    for number in range(count):
        pool.add(Backend(f"http://engine-{number:03}", CacheView(pool.index, 4096)))
    return pool


def prompt(*parts):
    """Each part is a token and how often it is repeated."""
    tokens = [token for token, count in parts for _ in range(count)]
    return HashedPrompt(len(tokens), prompt_hashes(tokens, b""), Keyspace.SHUNTER, "tokenizer")


def send(pool, prompt, routing=Routing(), session="", finish=True):  # noqa: B008
    decision = choose(routing, pool, pool.backends, prompt, session)
    in_flight = InFlightRequest(decision.backend, prompt, decision.cached_tokens)
    in_flight.finish_prefill()
    if finish:
        in_flight.finish(accepted=True)
    return decision


def test_a_chat_stays_with_its_history_however_many_turns_it_has():
    pool = pool_of(4)
    turns = [send(pool, prompt((1, 20 * turn))) for turn in range(1, 60)]
    assert len({decision.backend for decision in turns}) == 1


def test_a_long_queue_outweighs_a_cached_prefix_and_a_short_one_does_not():
    pool = pool_of(2)
    holder = send(pool, prompt((1, 1000))).backend
    holder.queued_tokens = 500
    assert send(pool, prompt((1, 1100))).reason == "cache"
    holder.queued_tokens = 5000
    decision = send(pool, prompt((1, 1200)))
    assert (decision.reason, decision.cached_tokens) == ("load", 0)


def test_a_slower_engine_gets_less():
    pool = pool_of(2)
    slow, fast = pool.backends
    slow.token_seconds, fast.token_seconds = 0.004, 0.001
    for number in range(30):
        send(pool, prompt((number, 200)), finish=False)
    assert fast.in_flight > 3 * slow.in_flight > 0


def test_one_popular_prefix_is_shared_out_under_load():
    pool = pool_of(4)
    for number in range(40):
        send(pool, prompt((1, 4000), (2 + number, 20)), finish=False)
    assert max(backend.in_flight for backend in pool.backends) <= 12


def test_chats_behind_one_system_prompt_fill_idle_caches_evenly():
    pool = pool_of(2)
    homes = Counter(send(pool, prompt((1, 320), (2 + n, 200))).backend for n in range(60))
    assert min(homes.values()) >= 25


def test_misses_avoid_an_engine_that_is_stuck_on_other_routers_requests():
    pool = pool_of(2)
    pool.backends[0].external_requests = 5
    assert {send(pool, prompt((n, 100))).backend for n in range(10)} == {pool.backends[1]}


def test_round_robin_rotates():
    pool = pool_of(3)
    order = [send(pool, prompt((1, 64)), Routing(Logic.ROUNDROBIN)).backend for _ in range(6)]
    assert order[:3] == order[3:] and set(order) == set(pool.backends)


def test_losing_a_back_end_moves_only_its_own_sessions():
    pool, routing = pool_of(4), Routing(Logic.SESSION, "user")
    before = {str(n): send(pool, HashedPrompt(0), routing, str(n)).backend for n in range(400)}
    assert min(Counter(before.values()).values()) > 60
    pool.remove(lost := pool.backends[1])
    for session, home in before.items():
        assert home is lost or send(pool, HashedPrompt(0), routing, session).backend is home
    assert send(pool, HashedPrompt(0), routing).reason == "no-session-key"


def test_prefixaware_ignores_load_once_the_match_is_long_enough():
    pool = pool_of(2)
    holder = send(pool, prompt((1, 64))).backend
    holder.external_requests = 100
    assert send(pool, prompt((1, 80)), Routing(Logic.PREFIXAWARE)).backend is holder
    strict = Routing(Logic.PREFIXAWARE, prefix_min_match_length=1000)
    assert send(pool, prompt((1, 96)), strict).backend is not holder


def test_loadaware_weighs_the_cached_share_against_relative_load():
    def stays(beta):
        pool = pool_of(2)
        holder = send(pool, prompt((1, 80))).backend
        holder.external_requests = 4
        routing = Routing(Logic.LOADAWARE, loadaware_beta=beta)
        return send(pool, prompt((1, 160)), routing).backend is holder

    # Half is cached, and the loads are 1 above and 1 below the mean, relative to it.
    assert stays(0.24) and not stays(0.26)


_KEYS = st.lists(st.integers(0, 7), max_size=6)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("ssecr"), _KEYS), max_size=40))
def test_the_index_agrees_with_plain_sets(steps):
    shared = PrefixIndex()
    views, sets = [CacheView(shared, 100) for _ in range(10)], [set() for _ in range(10)]
    for which, action, keys in steps:
        if action == "s":
            views[which].store(keys)
            sets[which] |= set(keys)
        elif action == "e":
            views[which].evict(keys)
            sets[which] -= set(keys)
        elif action == "c":
            views[which].clear()
            sets[which] = set()
        else:
            departed = views[which]
            departed.expect(keys)
            departed.close()
            views[which], sets[which] = CacheView(shared, 100), set()
            departed.remember(keys)
            departed.release(keys)
        depths = shared.match(range(8))
        assert [depths[v.slot] for v in views] == [min(set(range(9)) - held) for held in sets]
    assert shared.holders.keys() == set().union(*sets)


def test_the_index_is_bounded_and_keeps_the_starts_of_prompts(monkeypatch):
    monkeypatch.setattr(index, "MAX_BLOCKS", 50)
    shared = PrefixIndex()
    view = CacheView(shared, capacity=10)
    view.store(range(1000))
    view.remember(range(2000, 3000))
    assert sorted(shared.holders) == [*range(50), *range(2000, 2010)]
