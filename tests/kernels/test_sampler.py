"""The native sampler against transformers' logits processors."""

from array import array
from concurrent.futures import Future

import numpy as np
import pytest
import torch
import transformers
from pydantic import create_model

from shunter.backends.cpu import _native
from shunter.backends.limits import Limits
from shunter.backends.step import SamplingMetadata, Segment
from shunter.plan import Embed, Plan, Tensor
from shunter.sampling import Sampling
from tests.kernels.device import backend

VOCAB_SIZE = 2001
LOGITS = np.float32(np.random.default_rng(0).normal(0, 3, VOCAB_SIZE))
RANKED = np.argsort(-LOGITS).tolist()
PROMPT, OUTPUT = [RANKED[0], RANKED[-1], RANKED[3]], [RANKED[1], RANKED[1], RANKED[3]]


def sample(sampling, keys=(0,), logits=LOGITS, mask=None, **metadata):
    """One outcome for each key, from a model whose logits are always `logits`."""
    plan = Plan(Embed(Tensor.of(np.ones((len(logits), 1)))), Tensor.of(logits[:, None]))
    program = backend(_native.instruction_sets()[0]).load(plan, Limits(999, 999, 16))
    tokens = array("i", PROMPT + OUTPUT)
    segments = [
        Segment(
            tokens,
            5,
            1,
            1,
            array("i"),
            SamplingMetadata(sampling, key, len(PROMPT), **metadata),
            mask=mask,
        )
        for key in keys
    ]
    return program.run(segments).outcomes


def test_an_option_that_the_native_sampler_does_not_know_is_an_error():
    newer = create_model("Newer", top_a=(float, 0.0), __base__=Sampling)
    with pytest.raises(TypeError, match="top_a"):
        sample(newer())


def test_a_top_k_beyond_any_integer_type_keeps_every_token():
    keys = range(20)
    assert sample(Sampling(top_k=10**400), keys) == sample(Sampling(), keys)


def uniform(key, index):
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return ((x ^ x >> 31) >> 11) / 2**53


def probabilities(s):
    ids, scores = torch.tensor([PROMPT + OUTPUT]), torch.tensor(LOGITS).double()[None]
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(s.repetition_penalty))(ids, scores)
    for token in set(OUTPUT):
        scores[0, token] -= OUTPUT.count(token) * s.frequency_penalty + s.presence_penalty
    for token, bias in s.logit_bias.items():
        scores[0, token] += bias
    warpers = [
        transformers.TemperatureLogitsWarper(float(s.temperature)),
        s.top_k and transformers.TopKLogitsWarper(s.top_k),
        s.min_p and transformers.MinPLogitsWarper(s.min_p),
        s.typical_p < 1 and transformers.TypicalLogitsWarper(s.typical_p),
        s.top_p < 1 and transformers.TopPLogitsWarper(s.top_p),
    ]
    for warper in filter(None, warpers):
        scores = warper(ids, scores)
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=3),
        Sampling(top_k=1),
        Sampling(temperature=2, top_k=40),
        Sampling(temperature=4, top_k=500),
        Sampling(top_k=10**12),
        Sampling(top_p=0.9),
        Sampling(temperature=5, top_p=0.5),
        Sampling(top_p=0),
        Sampling(min_p=0.05),
        Sampling(min_p=1),
        Sampling(typical_p=0.3),
        Sampling(temperature=1.5, top_k=100, top_p=0.8, min_p=0.02, typical_p=0.7),
        Sampling(temperature=1.5, top_p=0.8, min_p=0.02),
        Sampling(repetition_penalty=1.3, frequency_penalty=-1.5, presence_penalty=0.7),
        Sampling(logit_bias={RANKED[0]: -100, RANKED[500]: 9}),
    ],
    ids=range(16),
)
def test_each_draw_is_the_token_that_its_uniform_number_falls_on(sampling):
    keys = [key * 0x1234567_89ABCDEF % 2**64 for key in range(300)]
    edges = np.cumsum(probabilities(sampling))
    expected = np.searchsorted(edges, [uniform(key, 6) for key in keys], side="right")
    assert [outcome.tokens[0] for outcome in sample(sampling, keys)] == expected.tolist()


def test_log_probabilities_are_the_raw_model_s():
    sampling = Sampling(
        temperature=0, repetition_penalty=5, logit_bias={RANKED[9]: 50}, logprobs=20
    )
    (outcome,) = sample(sampling)
    expected = torch.tensor(LOGITS).double().log_softmax(0).numpy()
    tokens, values = zip(*outcome.logprobs[0].top, strict=True)
    assert outcome.tokens == [RANKED[9]] and list(tokens) == RANKED[:20]
    np.testing.assert_allclose(values, expected[RANKED[:20]], atol=1e-6)
    assert outcome.logprobs[0].chosen == values[9]


def test_ties_go_to_the_lower_id_when_greedy_and_all_survive_top_k():
    logits = np.zeros(VOCAB_SIZE, np.float32)
    logits[[1900, 77, 640]] = 9
    assert sample(Sampling(temperature=0), logits=logits)[0].tokens == [77]
    assert {o.tokens[0] for o in sample(Sampling(top_k=1), range(50), logits)} == {77, 640, 1900}


def test_banned_tokens_come_back_at_their_index():
    banned = (RANKED[0], RANKED[1])
    assert sample(Sampling(temperature=0), banned=banned, banned_until=7)[0].tokens == [RANKED[2]]
    assert sample(Sampling(temperature=0), banned=banned, banned_until=6)[0].tokens == [RANKED[0]]


def test_a_mask_allows_only_its_bits_and_an_empty_one_fails_the_row():
    some, none = Future(), Future()
    some.set_result(np.array([1 << 31, 0b101], np.uint32).view(np.int32))
    none.set_result(np.zeros(2, np.int32))
    assert {o.tokens[0] for o in sample(Sampling(temperature=100), range(60), mask=some)} == {
        31,
        32,
        34,
    }
    assert "No token" in sample(Sampling(), mask=none)[0].error


@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1e300])
@pytest.mark.parametrize("penalty", [1e-300, 1e300])
@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}, {"typical_p": 0}])
def test_absurd_settings_still_draw_a_token(temperature, penalty, filters):
    (outcome,) = sample(Sampling(temperature=temperature, repetition_penalty=penalty, **filters))
    assert outcome.error is None and 0 <= outcome.tokens[0] < VOCAB_SIZE


def test_logits_that_are_not_numbers_fail_the_row():
    (outcome,) = sample(Sampling(logprobs=3), logits=np.full(VOCAB_SIZE, np.nan, np.float32))
    assert "not finite" in outcome.error
