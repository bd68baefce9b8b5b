"""Each family, from its folder and through llama.cpp's converter, against transformers."""

import numpy as np
import pytest

from shunter import LLM
from shunter.errors import LoadError
from tests.embeddings.texts import DOCUMENTS, QUERY, TEXTS
from tests.support.encoders import (
    CONVERTED,
    EMBEDDERS,
    RERANKERS,
    expected_vector,
    outputs,
    tiny_encoder,
)
from tests.support.models import tiny_gguf

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def forms(names):
    folders = [(name, backend) for name in names for backend in ("cpu", "torch")]
    return folders + [(name, "gguf") for name in names if name in CONVERTED]


def load(name, form, **settings):
    if form == "gguf":
        return LLM(tiny_gguf(name), dtype="float32", **settings)
    if name == "qwen3-reranker":  # Nothing in its first folder tells it from a chat model.
        settings["task"] = "rerank"
    return LLM(tiny_encoder(name), backend=form, dtype="float32", **settings)


def expected_logit(name, query, document, instruction=INSTRUCTION):
    folder, architecture = tiny_encoder(name), RERANKERS[name].architecture
    if not name.startswith("qwen3"):
        return outputs(folder, architecture, query, document).logits.item()
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    logits = outputs(folder, architecture, prompt).logits
    if name == "qwen3-classifier":
        return logits.item()
    tokenizer, _ = RERANKERS[name].tokenizer()
    yes, no = (logits[0, -1, tokenizer.token_to_id(word)].item() for word in ("yes", "no"))
    return yes - no


@pytest.mark.parametrize(("name", "form"), forms(EMBEDDERS))
def test_vectors_match_transformers(name, form):
    texts = TEXTS if form != "torch" else TEXTS[:3]
    with load(name, form) as llm:
        vectors = llm.embed(texts)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, [expected_vector(name, t) for t in texts], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "form"), [f for f in forms(RERANKERS) if f != ("bert-reranker", "gguf")]
)
def test_scores_match_transformers(name, form):
    documents = DOCUMENTS if form != "torch" else DOCUMENTS[:1]
    with load(name, form) as llm:
        logits = llm.rerank(QUERY, documents, raw_scores=True)
        scores = llm.rerank(QUERY, documents)
    expected = np.array([expected_logit(name, QUERY, each) for each in documents])
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-expected)), atol=1e-5)


@pytest.mark.parametrize("form", ["cpu", "gguf"])
def test_qwen3_reranker_takes_an_instruction(form):
    with load("qwen3-reranker", form) as llm:
        (logit,) = llm.rerank(QUERY, TEXTS[:1], instruction="Find {it}", raw_scores=True)
    assert logit == pytest.approx(
        expected_logit("qwen3-reranker", QUERY, TEXTS[0], "Find {it}"), abs=2e-5
    )


def test_a_bert_reranker_that_lost_its_pooler_in_conversion_is_refused():
    with pytest.raises(LoadError, match="lacks the pooler"):
        LLM(tiny_gguf("bert-reranker"))


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}], ids=["as stored", "int8"])
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "qwen3-embedding", "embeddinggemma"])
def test_a_vector_has_the_same_bits_in_any_batch_and_with_any_threads(name, settings):
    with LLM(tiny_encoder(name), threads=1, **settings) as llm:
        alone = [llm.embed([text])[0] for text in TEXTS]
    with LLM(tiny_encoder(name), threads=3, **settings) as llm:
        together = llm.embed(TEXTS[::-1] * 25)
    assert np.array_equal(together, alone[::-1] * 25)
