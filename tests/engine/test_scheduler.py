import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.backends.step import BLOCK_SIZE, Sampling
from shunter.engine import Finish, Limits, Media, Request
from shunter.engine.hashing import prompt_hashes
from shunter.engine.reports import BlocksRemoved, BlocksStored
from shunter.engine.sequence import Sequence
from shunter.engine.stepper import Stepper
from tests.engine.fake_program import VOCAB_SIZE, FakeProgram, continuation, next_token

TEXTS = [np.random.default_rng(seed).integers(0, VOCAB_SIZE, 400).tolist() for seed in range(3)]


class Harness:
    """Steps the scheduler by hand, so that arrivals fall exactly where a test puts them."""

    def __init__(self, blocks=64, **limits):
        self.limits = Limits(**{"context": 400, "rows": 64, "sequences": 4, "queue": 99, **limits})
        self.program = FakeProgram(blocks, self.limits)
        self.stepper = Stepper(self.program, self.limits, masker=None)
        self.updates = {}

    def add(self, request):
        self.updates[request] = []
        self.stepper.add([Sequence(request, self.updates[request].append)])
        return request

    def drain(self):
        for _ in range(20_000):
            if not self.stepper.sequences:
                return
            self.stepper.step()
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

    return Media(bytes([value, len(span)]), [span], encode)


@st.composite
def scenarios(draw):
    blocks = draw(st.integers(2, 12))
    kind = draw(st.sampled_from(["paged", "recurrent", "sliding"]))
    limits = {
        "context": draw(st.integers(2, blocks)) * BLOCK_SIZE,
        "rows": draw(st.integers(1, 70)),
        "sequences": draw(st.integers(1, 5)),
        "prefix_caching": draw(st.booleans()) or draw(st.booleans()),
        "draft": 0 if kind == "recurrent" else draw(st.integers(0, 7)),
        "recurrent": kind == "recurrent",
        "slides": kind == "sliding",
    }
    room = limits["context"] + (20 if kind == "sliding" else 0)
    arrivals = []
    for _ in range(draw(st.integers(1, 12))):
        prompt = draw(st.sampled_from(TEXTS))[: draw(st.integers(1, room - 1))]
        inputs, media = list(prompt), []
        if draw(st.integers(0, 3)) == 0:
            start = draw(st.integers(0, len(prompt) - 1))
            span = range(start, draw(st.integers(start + 1, len(prompt))))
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
        )
        after = draw(st.sampled_from(["nothing", "nothing", "nothing", "cancel", "purge"]))
        arrivals.append(
            (request, inputs, draw(st.integers(0, 30)), after, draw(st.integers(0, 11)))
        )
    return blocks, limits, arrivals


@settings(max_examples=250)
@given(scenarios())
def test_every_request_ends_rightly_and_no_block_leaks(scenario):
    blocks, limits, arrivals = scenario
    harness = Harness(blocks, **limits)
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

    harness.stepper.purge()
    pool = harness.stepper.cache.pool
    assert pool.used == 0
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(blocks))
    assert sorted(harness.stepper.cache._free_slots) == list(range(harness.limits.slots))


def test_the_next_turn_reuses_the_prompt_and_the_reply():
    for recurrent, cached in (False, 160), (True, 128):
        harness = Harness(recurrent=recurrent)
        first = Request(TEXTS[0][:70], 100)
        harness.run(first)
        second = Request([*first.prompt, *harness.tokens(first), 1, 2], 1)
        assert harness.run(second).cached_tokens == cached


def test_a_recurrent_model_resumes_where_two_prompts_parted():
    harness = Harness(recurrent=True)
    hits = [harness.run(Request(TEXTS[0][:100] + tail[:60], 1)).cached_tokens for tail in TEXTS]
    assert hits == [0, 0, 96]


def test_scopes_share_nothing():
    harness = Harness()
    hits = [
        harness.run(Request(TEXTS[0][:50], 1, scope=s)).cached_tokens for s in (b"a", b"b", b"a")
    ]
    assert hits == [0, 0, 48]


def test_choices_that_arrive_together_read_their_prompt_once():
    for recurrent in False, True:
        harness = Harness(recurrent=recurrent, rows=512)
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
    for event in harness.stepper.cache.events:
        if isinstance(event, BlocksStored):
            assert len(event.tokens) == len(event.hashes) * BLOCK_SIZE
            known |= set(event.hashes)
        elif isinstance(event, BlocksRemoved):
            known -= set(event.hashes)
    expected = prompt_hashes(TEXTS[2][:50], b"s") + prompt_hashes(TEXTS[1][:32], b"s")
    assert known == set(expected)
