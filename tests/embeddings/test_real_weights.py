"""Two published models, downloaded by name and served with default settings."""

import numpy as np

from shunter import LLM
from shunter.checkpoints import locate
from tests.support.encoders import outputs

QUERY = "How high is the tallest mountain?"
PASSAGES = [
    "Everest rises 8,849 metres above the sea.",
    "Bread needs flour, water, salt and time. " * 25,
    "Ça coûte 12 € — 東京タワー isn't a mountain.",
]


def test_minilm_matches_transformers_and_finds_the_answer():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with LLM(name) as llm:
        found = llm.embed([QUERY, *PASSAGES])
    states = (
        outputs(locate(name), "BertModel", text).last_hidden_state for text in (QUERY, *PASSAGES)
    )
    means = np.array([rows[0].mean(0) for rows in states])
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1)[:, None], atol=1e-4)
    assert (found[1:] @ found[0]).argmax() == 0


def test_the_ms_marco_cross_encoder_matches_transformers():
    name, kind = "cross-encoder/ms-marco-MiniLM-L6-v2", "BertForSequenceClassification"
    with LLM(name) as llm:
        found = llm.rerank(QUERY, PASSAGES, raw_scores=True)
    expected = [outputs(locate(name), kind, QUERY, each).logits.item() for each in PASSAGES]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert found.argmax() == 0
