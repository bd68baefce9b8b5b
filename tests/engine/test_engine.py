import subprocess
import sys
import threading
from contextlib import closing
from queue import SimpleQueue

import pytest

from shunter.backends.step import Readout
from shunter.engine import Engine, Finish, Limits, Media, Request
from shunter.errors import EngineError, OverloadedError, RequestError
from shunter.sampling import Sampling
from tests.engine.fake_program import FakeProgram, continuation, fake_plan
from tests.support.server import TINY

LIMITS = Limits(context=64, rows=16, sequences=2, blocks=8, queue=1)


class GatedProgram(FakeProgram):
    def __init__(self):
        super().__init__(fake_plan(), LIMITS)
        self.gate = threading.Event()
        self.fault = None

    def run(self, segments):
        assert self.gate.wait(30)
        if self.fault:
            raise self.fault
        return super().run(segments)


@pytest.fixture
def program():
    return GatedProgram()


@pytest.fixture
def engine(program):
    with closing(Engine(fake_plan(), program, LIMITS)) as engine:
        yield engine
        program.gate.set()


def test_a_full_queue_refuses_and_recovers(engine, program):
    updates = SimpleQueue()
    engine.submit([Request([1], 1) for _ in range(3)], updates.put)
    with pytest.raises(OverloadedError):
        engine.submit([Request([1], 1)], updates.put)
    assert engine.stats().waiting + engine.stats().running == 3
    program.gate.set()
    assert [updates.get(timeout=30).finish for _ in range(3)] == [Finish.LENGTH] * 3
    assert engine.complete([Request([2], 5)])[0].tokens == continuation([2], 5)


def test_a_failed_step_ends_every_request_and_refuses_new_ones(engine, program):
    program.fault = MemoryError("out of memory")
    program.gate.set()
    updates = engine.complete([Request([1], 9) for _ in range(3)])
    assert {(update.finish, update.error) for update in updates} == {(Finish.ERROR, engine.failure)}
    with pytest.raises(EngineError, match="out of memory"):
        engine.submit([Request([1], 1)], print)


class BrokenConstraint:
    def mask(self):
        raise ValueError("no way on")


def broken_image():
    yield
    raise ValueError("no pixels")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraint": BrokenConstraint()}, "no way on"),
        ({"media": [Media(b"", [range(1)], broken_image)]}, "no pixels"),
    ],
)
def test_one_request_s_fault_spares_its_neighbour(engine, program, options, message):
    program.gate.set()
    faulty, sound = engine.complete([Request([1, 2], 9, **options), Request([3], 9)])
    assert faulty.finish is Finish.ERROR and message in faulty.error
    assert sound.tokens == continuation([3], 9)


def test_a_listener_that_raises_loses_only_its_own_request(engine, program):
    program.gate.set()
    engine.submit([Request([1], 60)], lambda update: 1 / 0)
    assert engine.complete([Request([3], 9)])[0].tokens == continuation([3], 9)
    assert engine.stats().generated_tokens == 10


def test_a_cache_listener_that_raises_harms_no_request_or_other_listener(engine, program):
    heard = []
    engine.subscribe(lambda events: 1 / 0)
    engine.subscribe(heard.extend)
    program.gate.set()
    prompt = [1, 2] * 10
    assert engine.complete([Request(prompt, 9)])[0].tokens == continuation(prompt, 9)
    assert [event.tokens for event in heard] == [prompt[:16]]


def test_a_program_may_end_while_its_engine_is_busy():
    script = f"""
import threading
from shunter import runtime
from shunter.engine import Request
from shunter.settings import Settings

busy = threading.Event()
engine = runtime.start(Settings({str(TINY)!r})).engine
engine.submit([Request([5], 2000) for _ in range(32)], lambda update: busy.set())
busy.wait()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (Request([], 1), "prompt"),
        (Request([4], 1), "prompt"),
        (Request([-1], 1), "prompt"),
        (Request([1] * 60, 5), "prompt"),
        (Request([1], -1), "max_tokens"),
        (Request([1], 1, readout=Readout.LOGITS), "max_tokens"),
        (Request([1], 1, stop_tokens=frozenset([9])), "stop_token_ids"),
        (Request([1], 1, Sampling(logit_bias={7: 1})), "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_by_name_along_with_its_call(engine, request_, param):
    with pytest.raises(RequestError) as refusal:
        engine.submit([Request([1], 1), request_], print)
    assert refusal.value.param == param
    assert engine.stats().waiting == 0


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_p": 1.5},
        {"repetition_penalty": 0},
        {"logprobs": 21},
    ],
)
def test_an_option_out_of_range_cannot_be_put_in_a_request(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Sampling(**option)
