"""The torch sampler, on the GPU if there is one, against the native one."""

from array import array
from concurrent.futures import Future

import numpy as np
import pytest

from shunter.backends.limits import Limits
from shunter.backends.step import SamplingMetadata, Segment
from shunter.backends.torch import program as torch_program
from shunter.plan import Embed, Plan, Tensor
from shunter.sampling import Sampling

VOCABULARY = 200
LIMITS = Limits(rows=512, sequences=64, context=16, blocks=1)

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "cold": {"temperature": 1e-4},
    "plain": {},
    "top_k": {"top_k": 5},
    "top_k_past_the_end": {"top_k": 10**6},
    "negative_top_k": {"top_k": -1},
    "top_p": {"top_p": 0.6, "temperature": 1.5},
    "tiny_top_p": {"top_p": 1e-9},
    "min_p": {"min_p": 0.2},
    "typical_p": {"typical_p": 0.4},
    "filters": {"top_k": 40, "min_p": 0.02, "typical_p": 0.9, "top_p": 0.8, "temperature": 2},
    "repetition": {"repetition_penalty": 3.0, "temperature": 0},
    "frequency": {"frequency_penalty": -1.5, "presence_penalty": 0.7},
    "bias": {"logit_bias": {3: 6.0, 199: 5.5, 0: -100.0}},
}


def lookup_plan(logits):
    """Token t is followed by `logits[t]`, exactly."""
    return Plan(Embed(Tensor.of(np.eye(VOCABULARY))), Tensor.of(logits.T))


@pytest.fixture(scope="module")
def programs(backend):
    logits = np.random.default_rng(0).normal(0, 2, (VOCABULARY, VOCABULARY))
    logits[::2] = logits[::2].round()  # Many ties.
    return [backend(name).load(lookup_plan(logits), LIMITS) for name in ("torch", "cpu")]


def segment(seed, mask=None, **sampling):
    """Two scored rows, and five drawn ones."""
    random = np.random.default_rng(seed)
    tokens = array("i", random.choice(random.integers(0, VOCABULARY, 5), 7).tolist())
    key = int(random.integers(2**64, dtype=np.uint64))
    banned = tuple(range(0, VOCABULARY, 3))
    draw = SamplingMetadata(
        Sampling(**sampling), key, prompt_length=3, banned=banned, banned_until=5
    )
    made = Segment(tokens, 0, 7, 7, array("i", [0]), draw)
    if mask is not None:
        made.mask = Future()
        made.mask.set_result(np.array(mask, np.int32))
    return made


def tokens(program, segments):
    return [list(outcome.tokens) for outcome in program.run(segments).outcomes]


@pytest.mark.parametrize("name", SAMPLINGS)
def test_draws_the_native_tokens(programs, name):
    segments = [segment(seed, **SAMPLINGS[name]) for seed in range(30)]
    assert tokens(programs[0], segments) == tokens(programs[1], segments)


def test_reports_the_native_logprobs(programs):
    segments = [segment(n, logprobs=n, repetition_penalty=2.0) for n in (0, 1, 20)] + [segment(5)]
    ours, native = (program.run(segments).outcomes for program in programs)
    for outcome, expected in zip(ours, native, strict=True):
        for (chosen, top), wanted in zip(outcome.logprobs, expected.logprobs, strict=True):
            assert chosen == pytest.approx(wanted.chosen, abs=1e-5)
            np.testing.assert_allclose(top, wanted.top, atol=1e-5, rtol=0)


def test_a_mask_limits_the_last_row_and_forbids_tokens_past_its_end(programs):
    segments = [segment(seed, mask=[0b110, -(2**31)], temperature=seed % 2) for seed in range(40)]
    drawn = tokens(programs[0], segments)
    assert {each[-1] for each in drawn} == {1, 2, 63}
    assert drawn == tokens(programs[1], segments)


def test_a_row_with_no_token_left_fails_alone(programs):
    failed, other = programs[0].run([segment(0, mask=[0], logprobs=1), segment(1)]).outcomes
    assert "No token can be drawn" in failed.error
    assert other == programs[0].run([segment(1)]).outcomes[0]


@pytest.mark.parametrize("rows_at_once", [10, 1000])
def test_neighbours_with_other_settings_change_nothing(programs, monkeypatch, rows_at_once):
    monkeypatch.setattr(torch_program, "SAMPLED_AT_ONCE", rows_at_once * VOCABULARY)
    segments = [segment(n, logprobs=2, **each) for n, each in enumerate(SAMPLINGS.values())]
    alone = [programs[0].run([each]).outcomes[0] for each in segments]
    assert programs[0].run(segments).outcomes == alone
