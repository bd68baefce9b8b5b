"""Published models, downloaded once, against transformers."""

import numpy as np
import pytest

from benchmarks import divergence
from shunter.checkpoints import open_vocabulary
from shunter.settings import BackendChoice, Quantization, Settings
from tests.adapters.support import adapted_logits, trained
from tests.models.reference import transformers_logits
from tests.support.models import BACKENDS, GRANITE, SMOLLM2, logits

GPT2 = "openai-community/gpt2"
TEXT = "A shunter is a small locomotive that moves wagons about a yard. In 1950 there were"


@pytest.mark.parametrize(
    ("model", "backend"),
    [*((SMOLLM2, backend) for backend in BACKENDS), (GRANITE, "cpu"), (GPT2, "cpu")],
)
def test_real_model_matches_transformers(model, backend):
    prompt = tuple(open_vocabulary(model).tokenizer.encode(TEXT).ids)
    (ours,) = logits(model, backend, [prompt])
    np.testing.assert_allclose(ours, transformers_logits(model, prompt), rtol=0, atol=1e-3)


def test_an_adapter_of_a_real_model_matches_peft():
    prompt = tuple(open_vocabulary(SMOLLM2).tokenizer.encode(TEXT).ids)
    folder, theirs = trained(SMOLLM2, prompt=prompt, size=0.02, r=16, lora_alpha=32)
    assert np.abs(theirs - transformers_logits(SMOLLM2, prompt)).max() > 1
    np.testing.assert_allclose(adapted_logits(SMOLLM2, folder, prompt), theirs, rtol=0, atol=1e-3)


def test_int8_stays_close_to_the_published_weights():
    chunks = divergence.text_chunks(SMOLLM2, 2)
    settings = Settings(SMOLLM2, quantization=Quantization.INT8, backend=BackendChoice.CPU)
    reference = divergence.reference_logprobs(SMOLLM2, chunks)
    mean, _, _ = divergence.compare(reference, divergence.shunter_logprobs(settings, chunks))
    assert 0 < mean <= 0.005
