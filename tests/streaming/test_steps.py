"""A streamed step is long and reads most experts, so a prompt takes few, and each can stop."""

import threading
import time
from functools import partial

import pytest

from shunter.backends.cpu.tables import Tables
from shunter.engine.request import Finish, Request
from shunter.sampling import Sampling
from tests.streaming.runs import answers, counter, prompt, request, resident, streamed
from tests.support.models import tiny_model


def once_a_step_has_begun(monkeypatch, action):
    def check(_):
        monkeypatch.setattr(Tables, "check", real)
        action()

    real = Tables.check
    monkeypatch.setattr(Tables, "check", check)


def test_a_step_stops_when_its_only_request_is_cancelled(granite, monkeypatch):
    with streamed(granite, 1) as engine:
        unwanted = request(200)
        once_a_step_has_begun(monkeypatch, lambda: engine.cancel(unwanted))
        assert [update.finish for update in engine.complete([unwanted])] == [Finish.CANCELLED]
        assert counter(engine, "cache_misses") == 0


def test_a_client_that_times_out_within_every_step_still_gets_on(granite, monkeypatch):
    with streamed(granite, 1) as engine:
        for attempt in request(200), request(200):
            once_a_step_has_begun(monkeypatch, partial(engine.cancel, attempt))
            engine.complete([attempt])
        assert engine.complete([request(200)])[0].cached_tokens == 192


def test_a_step_stops_when_the_engine_is_closed(granite, monkeypatch):
    def close():
        closer.start()
        while not all(each.cancelled[0] for each in engine._stepper.sequences.values()):
            time.sleep(0.001)

    with streamed(granite, 1) as engine:
        closer = threading.Thread(target=engine.close)
        once_a_step_has_begun(monkeypatch, close)
        updates = engine.complete([request(100), request(100, seed=1)])
        closer.join()
        assert [update.error for update in updates] == ["The engine has been closed."] * 2
        assert counter(engine, "cache_misses") == 0


def test_a_step_goes_on_for_the_requests_that_are_still_wanted(granite, monkeypatch):
    with resident(granite) as engine:
        expected = answers(engine, [request(50)])
    with streamed(granite, 1) as engine:
        unwanted = request(100, seed=1)
        once_a_step_has_begun(monkeypatch, lambda: engine.cancel(unwanted))
        cancelled, wanted = engine.complete([unwanted, request(50)])
    assert cancelled.finish is Finish.CANCELLED
    assert [(wanted.tokens, wanted.logprobs)] == expected


@pytest.mark.usefixtures("few_buffers")
@pytest.mark.parametrize("name", ["qwen3.5-moe", "token_routed"])
def test_wherever_a_step_is_stopped_a_retry_gets_the_same_answer(name, token_routed, monkeypatch):
    model = token_routed if name == "token_routed" else tiny_model(name)
    with resident(model) as engine:
        expected = answers(engine, [request(200)])
    with streamed(model, 1) as engine:
        for seconds in 0, 0.001, 0.002, 0.004, 0.008:
            engine.purge_cache().result()
            unwanted = request(200)
            timer = threading.Timer(seconds, engine.cancel, [unwanted])
            once_a_step_has_begun(monkeypatch, timer.start)
            engine.complete([unwanted])
            timer.join()
            assert answers(engine, [request(200)]) == expected


@pytest.mark.parametrize("name", ["qwen3.5-moe", "granite-4-h-moe"])
def test_a_recurrent_model_takes_its_snapshots_without_cutting_the_prompt(name):
    def converse(engine):
        first = Request(prompt(150), 1, Sampling(temperature=0, logprobs=3), branches=[40, 100])
        later = [
            Request(prompt(end) + prompt(9, seed=1), 4, first.sampling) for end in (145, 100, 40)
        ]
        updates = [engine.complete([each])[0] for each in (first, *later)]
        return updates[0].steps, [(u.cached_tokens, u.tokens, u.logprobs) for u in updates]

    with resident(tiny_model(name)) as engine:
        _, expected = converse(engine)
    assert [cached for cached, *_ in expected] == [0, 144, 96, 32]
    with streamed(tiny_model(name), 0) as engine:
        assert converse(engine) == (1, expected)
