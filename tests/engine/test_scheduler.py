from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.backends.step import BLOCK_SIZE
from shunter.engine import Finish, Limits, Media, Request
from shunter.engine.cache.disk import Folder, Store
from shunter.engine.hashing import prompt_hashes
from shunter.engine.reports import BlocksRemoved, BlocksStored
from shunter.engine.sequence import Sequence
from shunter.engine.speculation import NgramProposer
from shunter.engine.stepper import Stepper
from shunter.sampling import Sampling
from tests.engine.fake_program import (
    VOCAB_SIZE,
    FakeProgram,
    continuation,
    fake_draft,
    fake_plan,
    next_token,
)
from tests.support.drafts import guess_always

TEXTS = [np.random.default_rng(seed).integers(0, VOCAB_SIZE, 400).tolist() for seed in range(3)]
EVERY_KIND = {"window": 20, "recurrent": True}


@pytest.fixture(autouse=True, scope="module")
def _unweighed():
    with pytest.MonkeyPatch.context() as monkeypatch:
        guess_always(monkeypatch)
        yield


class Harness:
    """Steps the scheduler by hand, so that arrivals fall exactly where a test puts them."""

    def __init__(self, full=True, window=None, recurrent=False, folder=None, **limits):
        limits = {
            "context": 400,
            "rows": 64,
            "sequences": 4,
            "blocks": 64,
            "snapshots": 8,
            **limits,
        }
        windowed_layers = limits.pop("windowed_layers", 1)
        whole_images = limits.pop("whole_images", False)
        draft_model = limits.pop("draft_model", None)
        streams_experts = limits.pop("streams_experts", False)
        slots = recurrent * (limits["sequences"] + limits.pop("snapshots"))
        self.limits = Limits(**limits, slots=slots)
        plan = fake_plan(full, window, recurrent, windowed_layers, whole_images)
        proposers = [NgramProposer(self.limits.prefix_caching)]
        if draft_model is not None:
            self.draft = fake_draft(self.limits, **draft_model)
            proposers.append(self.draft)
        program = FakeProgram(plan, self.limits)
        program.streams_experts = streams_experts
        store = folder and Store(Folder(folder, 1 << 30), "fake", plan, program)
        self.stepper = Stepper(plan, program, self.limits, None, proposers, store)
        self.updates = {}
        self.most_blocks = self.most_window_blocks = 0

    def add(self, request):
        self.updates[request] = []
        self.stepper.add([Sequence(request, self.updates[request].append)])
        return request

    def step(self):
        self.stepper.step()
        stats = self.stepper.stats()
        self.most_blocks = max(self.most_blocks, stats.used_blocks)
        self.most_window_blocks = max(self.most_window_blocks, stats.used_window_blocks)

    def promised(self):
        """The prompts that the events say are cached, and not as a part of a longer one."""
        prompts, held = {None: []}, set()
        for event in self.stepper.cache.events.pending:
            if isinstance(event, BlocksStored):
                held.update(event.hashes)
                before = prompts.get(event.parent, [])
                for count, block in enumerate(event.hashes, 1):
                    prompts[block] = before + event.tokens[: count * BLOCK_SIZE]
            else:
                held -= set(event.hashes if isinstance(event, BlocksRemoved) else held)
        chains = {block: prompt_hashes(prompts[block], b"") for block in held}
        whole = [
            block for block, chain in chains.items() if chain[-1] == block and held >= {*chain}
        ]
        inner = {parent for block in held for parent in chains[block][:-1]}
        return sorted(prompts[block] for block in whole if block not in inner)

    def drain(self):
        for _ in range(20_000):
            if not self.stepper.sequences:
                return
            self.step()
        raise AssertionError("the requests never ended")

    def run(self, request):
        self.add(request)
        self.drain()
        return self.updates[request][-1]

    def tokens(self, request):
        return [token for update in self.updates[request] for token in update.tokens]


def image(value, span, encoded=None):
    def encode():
        yield
        if encoded is not None:
            encoded.append(value)
        return np.full((len(span), 1), value, np.float32)

    return Media(f"{value} {len(span)}".encode(), [span], encode)


@st.composite
def scenarios(draw):
    blocks = draw(st.integers(2, 24))
    recurrent, slides = draw(st.integers(0, 2)) == 0, draw(st.integers(0, 3)) == 0
    limits = {
        "blocks": blocks,
        "context": draw(st.integers(2, blocks)) * BLOCK_SIZE - draw(st.integers(0, 1)),
        "rows": draw(st.integers(1, 70)),
        "sequences": draw(st.integers(1, 5)),
        "prefix_caching": draw(st.booleans()) or draw(st.booleans()),
        "draft": draw(st.integers(0, 7)),
        "draft_model": draw(st.sampled_from([None, {}, {"window": 17}, EVERY_KIND])),
        "slides": slides,
        "full": draw(st.booleans()),
        "window": draw(st.sampled_from([None, None, 1, 2, 16, 17, 18, 40])),
        "windowed_layers": draw(st.integers(1, 2)),
        "recurrent": recurrent,
        "whole_images": not (recurrent or slides) and draw(st.booleans()),
        "snapshots": draw(st.integers(0, 8)),
        "streams_experts": recurrent and draw(st.booleans()),
    }
    room = limits["context"] + (15 if slides else 0)
    arrivals = []
    for _ in range(draw(st.integers(1, 12))):
        prompt = draw(st.sampled_from(TEXTS))[: draw(st.integers(1, room - 1))]
        inputs, media = list(prompt), []
        if draw(st.integers(0, 3)) <= 2 * limits["whole_images"]:
            start = draw(st.integers(0, len(prompt) - 1))
            span = range(start, draw(st.integers(start + 1, len(prompt))))
            span = span[: limits["rows"]] if limits["whole_images"] else span
            media = [image(value := draw(st.integers(7, 8)), span)]
            inputs[span.start : span.stop] = [value] * len(span)
        scored = len(prompt) <= limits["context"] and draw(st.integers(0, 4)) == 0
        request = Request(
            prompt,
            draw(st.integers(0, room - len(prompt))),
            Sampling(logprobs=0),
            stop_tokens=frozenset([0] if draw(st.integers(0, 4)) == 0 else []),
            media=media,
            score_prompt=scored,
            branches=sorted(draw(st.lists(st.integers(0, len(prompt)), max_size=3))),
        )
        after = draw(st.sampled_from(["nothing", "nothing", "nothing", "cancel", "purge"]))
        arrivals.append(
            (request, inputs, draw(st.integers(0, 30)), after, draw(st.integers(0, 11)))
        )
    return limits, arrivals


@settings(max_examples=300)
@given(scenarios())
def test_every_request_ends_rightly_and_no_block_leaks(scenario):
    limits, arrivals = scenario
    play(Harness(**limits), limits, arrivals)


@settings(max_examples=20)
@given(scenarios())
def test_every_request_ends_rightly_with_a_cache_on_disk_that_an_earlier_engine_filled(scenario):
    limits, arrivals = scenario
    with TemporaryDirectory() as folder:
        for order in arrivals, arrivals[::-1]:
            harness = Harness(**limits, folder=folder)
            play(harness, limits, order)
            harness.stepper.cache.disk.close(flush=True)


def play(harness, limits, arrivals):
    cancelled = set()
    for request, _, steps, after, victim in arrivals:
        harness.add(request)
        for _ in range(steps):
            harness.stepper.step()
        if after == "cancel":
            cancelled.add(victim := list(harness.updates)[victim % len(harness.updates)])
            harness.stepper.end(victim, Finish.CANCELLED)
        elif after == "purge":
            harness.stepper.purge()
    harness.drain()

    for request, inputs, *_ in arrivals:
        *earlier, last = updates = harness.updates[request]
        assert last.finish and not any(update.finish for update in earlier)
        expected = continuation(inputs, request.max_tokens, request.stop_tokens, limits["context"])
        tokens = harness.tokens(request)
        assert [-entry.chosen for update in updates for entry in update.logprobs] == tokens
        if last.finish is Finish.CANCELLED:
            assert request in cancelled and tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        if request.score_prompt:
            scores = [-entry.chosen for entry in updates[0].prompt_logprobs]
            assert scores == [next_token(inputs[:end]) for end in range(1, len(inputs))]

    for prompt in harness.promised()[:4]:
        if len(prompt) < limits["context"] and prompt in harness.promised():
            assert harness.run(Request([*prompt, 0], 0)).cached_tokens == len(prompt)

    harness.stepper.purge()
    cache = harness.stepper.cache
    caches = [cache, harness.draft._cache] if limits["draft_model"] is not None else [cache]
    for pool in (pool for each in caches for pool in (each.pool, each.window_pool)):
        assert pool.used == 0
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
    if limits["recurrent"]:
        assert sorted(cache.managers[-1].free_slots) == list(range(harness.limits.slots))


@pytest.mark.parametrize(
    ("kinds", "cached"),
    [({}, 160), ({"window": 20}, 160), ({"recurrent": True}, 128), (EVERY_KIND, 128)],
)
@pytest.mark.parametrize("draft", [0, 7])
def test_the_next_turn_reuses_the_prompt_and_the_reply(kinds, cached, draft):
    harness = Harness(**kinds, draft=draft, draft_model={})
    first = Request(TEXTS[0][:70], 100)
    harness.run(first)
    second = Request([*first.prompt, *harness.tokens(first), 1, 2], 1)
    assert harness.promised() == [second.prompt[:cached]]
    assert harness.run(second).cached_tokens == cached


@pytest.mark.parametrize("window", [32, 64, 128])
def test_windowed_layers_hold_blocks_in_proportion_to_the_window(window):
    harness = Harness(window=window, rows=16, context=1600, blocks=100, draft=7)
    harness.run(Request(TEXTS[0] * 3, 400))
    assert harness.most_blocks == 100
    assert window // BLOCK_SIZE <= harness.most_window_blocks <= window // BLOCK_SIZE + 2


def test_a_long_prompt_leaves_other_conversations_their_windows():
    harness = Harness(window=20, rows=32, sequences=1, context=1600, blocks=120)
    first = Request(TEXTS[0][:100], 100)
    harness.run(first)
    harness.run(Request(TEXTS[1] * 3, 1))
    assert harness.stepper.stats().window_blocks == 32
    # A template may drop the reply, and the prompt's last tokens with it.
    assert harness.run(Request(first.prompt[:90] + TEXTS[2][:9], 0)).cached_tokens == 80


def test_chats_whose_long_replies_are_left_out_keep_their_windows_in_a_full_pool():
    harness = Harness(window=64, windowed_layers=5, rows=16, sequences=1, context=800, blocks=150)
    chats, hits = [text[:100] for text in TEXTS[:2]], []
    for turn in range(4):
        for chat in chats:
            hits.append(harness.run(Request(list(chat), 400)).cached_tokens)
            chat += TEXTS[2][turn:][:32]
    assert hits == [0, 0, 96, 96, 128, 128, 160, 160]


@pytest.mark.parametrize("kinds", [{"window": 20, "windowed_layers": 5}, {"recurrent": True}])
def test_the_next_turn_hits_after_a_reply_that_was_pre_empted_and_recomputed(kinds):
    harness = Harness(**kinds, rows=16, blocks=26)
    harness.add(Request(TEXTS[1][:10], 390))
    first = harness.add(Request(TEXTS[0][:70], 250))
    harness.drain()
    assert harness.stepper.stats().preempted
    assert harness.run(Request(first.prompt + TEXTS[2][:9], 1)).cached_tokens == 64


def test_a_prefix_whose_window_is_evicted_is_withdrawn_and_recomputed():
    harness = Harness(window=20, rows=32, sequences=1, context=400, blocks=200)
    prompts = [TEXTS[0][start : start + 100] for start in range(24)]
    for prompt in prompts:
        harness.run(Request(prompt, 1))
    assert prompts[0][:96] not in harness.promised()
    assert prompts[-1][:96] in harness.promised()
    assert [harness.run(Request(prompts[0], 1)).cached_tokens for _ in range(2)] == [0, 96]


def test_a_full_window_pool_pre_empts():
    harness = Harness(window=20, rows=16, sequences=8, blocks=52)
    requests = [harness.add(Request(TEXTS[0][start : start + 5], 60)) for start in range(8)]
    harness.drain()
    assert harness.most_blocks < 52 and harness.stepper.stats().preempted
    assert [harness.tokens(r) for r in requests] == [continuation(r.prompt, 60) for r in requests]


def test_a_recurrent_model_resumes_where_two_prompts_parted():
    harness = Harness(recurrent=True)
    hits = [harness.run(Request(TEXTS[0][:100] + tail[:60], 1)).cached_tokens for tail in TEXTS]
    assert hits == [0, 0, 96]


RESUMING = [{"window": 20, "windowed_layers": 5}, {"recurrent": True}, EVERY_KIND]
"""Models that cannot resume from just any block."""


@pytest.mark.parametrize("kinds", RESUMING)
def test_a_prompt_resumes_where_an_earlier_one_was_expected_to_branch(kinds):
    harness = Harness(**kinds, rows=16)
    harness.run(Request(TEXTS[0][:390], 1, branches=[100, 200]))
    later = [Request(TEXTS[0][:end] + TEXTS[1][:9], 1, branches=[100]) for end in (200, 100)]
    assert [harness.run(request).cached_tokens for request in later] == [192, 96]


@pytest.mark.parametrize("kinds", RESUMING)
def test_the_start_of_a_turn_stays_cached_through_all_its_rounds(kinds):
    harness = Harness(**kinds, rows=16, context=1600, blocks=120, snapshots=4)
    text = TEXTS[0] * 4
    for end in range(100, 1600, 50):
        harness.run(Request(text[:end], 1, branches=[40, 100, end]))
    assert harness.run(Request(text[:100] + TEXTS[1][:9], 1)).cached_tokens == 96


def test_a_long_session_leaves_another_conversation_its_snapshots():
    harness, system = Harness(recurrent=True, blocks=400), TEXTS[0][:40]
    waiting = system + TEXTS[1][:60]
    harness.run(Request(waiting, 1, branches=[40, 100]))
    for end in range(32, 280, 16):  # Each reply is left out of the next turn.
        harness.run(Request(system + TEXTS[2][:end], 70, branches=[40, 40 + end]))
    assert harness.run(Request([*waiting, 0], 1)).cached_tokens == 96


@pytest.mark.parametrize("kinds", [{}, *RESUMING])
@pytest.mark.parametrize(("rows", "lost"), [(7, 63), (40, 63), (64, 0), (100, 0)])
def test_a_retry_resumes_where_a_cancelled_prompt_had_got_to(kinds, rows, lost):
    harness = Harness(**kinds, rows=rows)
    given_up = harness.add(Request(TEXTS[0][:390], 5))
    sequence = harness.stepper.sequences[given_up]
    while sequence.computed < 200:
        harness.step()
    harness.stepper.end(given_up, Finish.CANCELLED)
    retry = Request(given_up.prompt, 5)
    whole_blocks = sequence.computed // BLOCK_SIZE * BLOCK_SIZE
    assert 0 <= whole_blocks - harness.run(retry).cached_tokens <= lost
    assert harness.tokens(retry) == continuation(retry.prompt, 5)


def test_scopes_share_nothing():
    harness = Harness()
    hits = [
        harness.run(Request(TEXTS[0][:50], 1, scope=s)).cached_tokens for s in (b"a", b"b", b"a")
    ]
    assert hits == [0, 0, 48]


def test_choices_that_arrive_together_read_their_prompt_once():
    for kinds in {}, {"window": 20}, {"recurrent": True}, EVERY_KIND:
        harness = Harness(**kinds, rows=512)
        choices = [harness.add(Request(TEXTS[0][:100], 2, choice=index)) for index in range(3)]
        harness.drain()
        assert [harness.updates[each][-1].cached_tokens for each in choices] == [0, 96, 96]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    harness = Harness(blocks=8, context=128)
    for text in TEXTS[0], TEXTS[1], TEXTS[0], TEXTS[2][:20]:
        harness.run(Request(text[:50], 1))
    harness.run(Request(TEXTS[2][100:120], 1))
    assert harness.run(Request(TEXTS[0][:50], 1)).cached_tokens == 48
    assert harness.run(Request(TEXTS[1][:50], 1)).cached_tokens == 32


def test_a_stream_takes_part_in_every_step_of_a_long_prompt():
    harness = Harness()
    stream = harness.add(Request(TEXTS[0][:5], 300))
    harness.stepper.step()
    prompt = harness.add(Request(TEXTS[1][:350], 1))
    while not harness.updates[prompt]:
        before = len(harness.tokens(stream))
        harness.stepper.step()
        assert len(harness.tokens(stream)) == before + 1


def test_an_image_is_encoded_once_even_if_its_last_block_is_not_cached():
    harness, encoded = Harness(), []
    for tail in TEXTS:
        harness.run(Request(TEXTS[0][:40] + tail[:9], 1, media=[image(7, range(3, 40), encoded)]))
    assert encoded == [7]


def test_cache_events_track_what_a_router_can_expect():
    harness, known = Harness(blocks=6, context=96), set()
    for text in TEXTS:
        harness.run(Request(text[:50], 1, scope=b"s"))
    for event in harness.stepper.cache.events.pending:
        if isinstance(event, BlocksStored):
            assert len(event.tokens) == len(event.hashes) * BLOCK_SIZE
            known |= set(event.hashes)
        elif isinstance(event, BlocksRemoved):
            known -= set(event.hashes)
    expected = prompt_hashes(TEXTS[2][:50], b"s") + prompt_hashes(TEXTS[1][:32], b"s")
    assert known == set(expected)
