"""The Monarch Mixer against the original Julia model."""

from collections import Counter

import numpy as np
import pytest

from shunter.backends.step import Readout
from shunter.chat import Tokenizer
from shunter.checkpoints import CATALOGUE, dummy_checkpoint, open_checkpoint, open_vocabulary
from shunter.engine.request import Request
from shunter.models import build_model
from shunter.sampling import Sampling
from shunter.settings import Precision, Speculation
from tests.monarch.checkpoints import FOLDER, NAMES, expected, expected_logits
from tests.support.models import running

GREEDY = Sampling(temperature=0, logprobs=5)


def start(name, backend="cpu", **settings):
    return running(FOLDER / name, backend, max_model_len=None, dtype=Precision.AUTO, **settings)


@pytest.fixture(
    scope="module", params=[(n, b) for n in NAMES for b in ("cpu", "torch")], ids="-".join
)
def served(request):
    with start(*request.param, threads=1) as engine:
        yield request.param[0], engine


def test_logits_match_at_every_position(served):
    name, engine = served
    for case in expected(name)["cases"]:
        (update,) = engine.complete([Request(case["window_ids"], 0, readout=Readout.LOGITS)])
        wanted = expected_logits(name)[f"{case['name']}.logits"]
        np.testing.assert_allclose(update.rows, wanted, atol=1e-4, rtol=0)


def test_greedy_decoding_matches_inside_the_window_and_past_it(served):
    name, engine = served
    cases = expected(name)["cases"]
    updates = engine.complete([Request(c["ids"], len(c["greedy_ids"]), GREEDY) for c in cases])
    for case, update in zip(cases, updates, strict=True):
        assert update.tokens == case["greedy_ids"]
        logits = expected_logits(name)[f"{case['name']}.greedy_logits"].astype(np.float64)
        wanted = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        for step, logprobs in enumerate(update.logprobs):
            ids, values = zip(*logprobs.top, strict=True)
            np.testing.assert_allclose(values, wanted[step, list(ids)], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "backend", "rarest"), [*((n, "cpu", 1e-3) for n in NAMES), (NAMES[0], "torch", 0.05)]
)
def test_sampling_keeps_the_originals_tokens_at_their_probabilities(name, backend, rarest):
    """Enough draws are made to see every kept token that is more likely than `rarest`."""
    prompts = {case["name"]: case["ids"] for case in expected(name)["cases"]}
    with start(name, backend, threads=1) as engine:
        for case in expected(name)["sampling_cases"]:
            sampling = Sampling(**{key: case[key] for key in ("temperature", "top_k", "top_p")})
            wanted = dict(zip(case["kept_ids"], case["probs"], strict=True))
            likely = {token: p for token, p in wanted.items() if p > rarest}
            n = max(100, int(10 / min(likely.values())))
            draws = [Request(prompts[case["case"]], 1, sampling, seed=seed) for seed in range(n)]
            counts = Counter(update.tokens[0] for update in engine.complete(draws))
            assert likely.keys() <= counts.keys() <= wanted.keys()
            for token, p in likely.items():
                assert abs(counts[token] - n * p) <= 5 * np.sqrt(n * p * (1 - p))


@pytest.mark.parametrize("name", NAMES)
def test_text_is_encoded_and_decoded_as_in_the_original(name):
    tokenizer = Tokenizer(open_vocabulary(FOLDER / name))
    reference = expected(name)
    for case in reference["tokenizer_cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]
        assert tokenizer.count_dropped(case["text"]) == len(case["text"]) - len(case["decoded"])
    for case in reference["cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        spelled = b"".join(tokenizer.token_pieces[token] for token in case["greedy_ids"])
        assert spelled.hex() == case["greedy_bytes_hex"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"threads": 1, "speculative": Speculation.OFF}, {"max_kv_blocks": 5}],
    ids=["batched", "one-thread", "pre-empted"],
)
def test_a_batch_on_both_sides_of_the_windows_edge_is_bit_identical(settings):
    rng = np.random.default_rng(0)
    sampling = Sampling(temperature=0.8, top_k=40, logprobs=3)
    requests = [
        Request(rng.integers(300, size=length).tolist(), 14, sampling, seed=length)
        for length in (1, 17, 23, 30, 35, 36, 37, 90)  # The window is 36.
    ]
    with start("tiny-monarch", prefix_caching=False) as engine:
        alone = [engine.complete([request])[0] for request in requests]
    with start("tiny-monarch", **settings) as engine:
        for _ in ("cold", "cached"):
            for one, other in zip(alone, engine.complete(requests), strict=True):
                assert (one.tokens, one.logprobs) == (other.tokens, other.logprobs)


def test_a_repeated_prompt_hits_the_prefix_cache():
    with start("tiny-monarch") as engine:
        updates = [engine.complete([Request(range(34), 8, GREEDY)])[0] for _ in range(2)]
    assert [update.cached_tokens for update in updates] == [0, 32]


@pytest.mark.parametrize("name", NAMES)
def test_the_parameter_count_is_the_originals(name):
    model = build_model(open_checkpoint(FOLDER / name))
    assert model.parameter_count == expected(name)["n_parameters"]


def test_the_catalogues_dimensions_give_the_published_parameter_count():
    model = build_model(dummy_checkpoint(CATALOGUE["monarchslm"].config))
    assert model.parameter_count == 4_983_040
