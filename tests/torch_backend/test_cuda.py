"""What only a real GPU can show. The other tests here use one too, if it is there."""

import warnings

import pytest
import torch

from shunter import runtime
from shunter.backends.step import Readout, SamplingMetadata
from shunter.checkpoints import dummy_checkpoint
from shunter.engine import Request
from shunter.sampling import Sampling
from shunter.settings import Settings, Speculation
from tests.torch_backend.plans import LIMITS, mixture
from tests.torch_backend.steps import sequence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EVERYTHING = Sampling(
    temperature=0.9,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.95,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    presence_penalty=0.1,
    logit_bias={7: 1.0},
    logprobs=3,
)


def test_a_step_waits_for_the_device_once(backend):
    program = backend("torch", "bfloat16").load(mixture(), LIMITS)
    segments = [sequence(20, slot) for slot in range(3)]
    for segment in segments[1:]:
        segment.readout, segment.outputs, segment.metadata = (
            Readout.TOKENS,
            4,
            SamplingMetadata(EVERYTHING, 1, 18),
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            program.run(segments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_a_full_size_model_answers_alike_however_it_is_scheduled():
    def answers(count, **settings):
        requests = [
            Request(list(range(n + 5, n + 305 + 9 * n)), 40, EVERYTHING, seed=n, score_prompt=n > 2)
            for n in range(count)
        ]
        settings = Settings("", max_batch_size=64, **settings)
        started = runtime.start(settings, dummy_checkpoint("tr-hash-moe-500m"))
        try:
            assert "bfloat16" in started.backend.description
            cold, cached = (started.engine.complete(requests)[:3] for _ in range(2))
        finally:
            started.engine.close()
        return [[(each.tokens, each.logprobs) for each in run] for run in (cold, cached)]

    cold, cached = answers(3, max_kv_blocks=30, chunk_size=37, speculative=Speculation.OFF)
    assert [len(tokens) for tokens, _ in cold] == [40] * 3
    assert cached == cold
    assert answers(64, max_kv_blocks=4000, chunk_size=700) == [cold, cold]
