"""The routes, over real sockets."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from shunter import LLM
from shunter.errors import RequestError
from tests.embeddings.texts import DOCUMENTS, QUERY, TEXTS
from tests.support.encoders import WINDOW, expected_vector, outputs, tiny_encoder
from tests.support.server import serve, wait_for

LONG = "the sea and no " * 100


@pytest.fixture(scope="module")
def embedder():
    with serve(tiny_encoder("bert"), "--embeddings", "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with serve(tiny_encoder("bert-reranker"), "--dtype", "float32") as server:
        yield server


def vectors(server, **body):
    answer = server.post("/v1/embeddings", body)
    assert answer.status == 200, answer.text
    return np.array([entry["embedding"] for entry in answer.json["data"]], np.float32)


def logit(query, document, **tokenizing):
    folder = tiny_encoder("bert-reranker")
    return outputs(
        folder, "BertForSequenceClassification", query, document, **tokenizing
    ).logits.item()


def test_openais_client_gets_the_same_bits_in_base64_as_floats_have(embedder):
    reply = embedder.openai.embeddings.create(model="any", input=TEXTS)
    found = np.array([entry.embedding for entry in reply.data], np.float32)
    assert [entry.index for entry in reply.data] == list(range(len(TEXTS)))
    assert np.array_equal(found, vectors(embedder, input=TEXTS))
    np.testing.assert_allclose(found, [expected_vector("bert", text) for text in TEXTS], atol=1e-5)
    counts = [embedder.post("/tokenize", {"prompt": text}).json["count"] for text in TEXTS]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(counts)


def test_llama_servers_route_gives_the_same_vectors_in_its_own_shape(embedder):
    wanted = vectors(embedder, input=TEXTS)
    for body in ({"content": TEXTS}, {"input": TEXTS}, {"content": TEXTS[0]}):
        reply = embedder.post("/embedding", body).json
        assert [entry["index"] for entry in reply] == list(range(len(reply)))
        found = np.array([entry["embedding"] for entry in reply], np.float32)
        assert np.array_equal(found, wanted[: len(reply), None])
    assert embedder.post("/embeddings", {"input": "sea"}).json["object"] == "list"
    assert "/embedding," in embedder.post("/embeddings", {"content": "sea"}).text
    assert embedder.get("/props").json["chat_template"] == ""


def test_prometheus_counts_and_times_requests(embedder, reranker):
    names = (
        "request_success_total",
        "e2e_request_latency_seconds_count",
        "request_prompt_tokens_sum",
    )

    def totals(server):
        lines = [line.rpartition(" ") for line in server.get("/metrics").text.splitlines()]
        return np.array(
            [sum(float(n) for s, _, n in lines if s.startswith(f"vllm:{name}{{")) for name in names]
        )

    asked = {"input": TEXTS, "query": QUERY, "documents": DOCUMENTS}
    for server, path in (embedder, "/v1/embeddings"), (reranker, "/reranking"):
        before = totals(server)
        tokens = server.post(path, asked).json["usage"]["prompt_tokens"]
        assert list(totals(server) - before) == [1, 1, tokens]


def test_token_ids_give_what_their_text_gives(embedder):
    ids = embedder.post("/tokenize", {"prompt": TEXTS[0]}).json["tokens"]
    expected = vectors(embedder, input=TEXTS[0])
    assert np.array_equal(vectors(embedder, input=ids), expected)
    assert np.array_equal(vectors(embedder, input=[ids], add_special_tokens=False), expected)
    assert np.array_equal(vectors(embedder, input=[ids[1:-1]], add_special_tokens=True), expected)


def test_fewer_dimensions_are_normalised_again(embedder):
    whole = expected_vector("bert", TEXTS[0])[:5]
    found = vectors(embedder, input=TEXTS[0], dimensions=5)
    np.testing.assert_allclose(found[0], whole / np.linalg.norm(whole), atol=1e-5)


def test_voyages_and_jinas_names_for_fields_are_read(embedder):
    expected = vectors(embedder, input=TEXTS[0], dimensions=5, normalize=False)
    found = vectors(embedder, input=TEXTS[0], output_dimension=5, normalized=False)
    assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"truncate": True}, WINDOW),
        ({"truncate_prompt_tokens": -1}, WINDOW),
        ({"truncate_prompt_tokens": 9}, 9),
    ],
)
def test_a_long_text_is_cut_only_on_request_and_the_reply_says_so(embedder, fields, length):
    answer = embedder.post("/v1/embeddings", {"input": ["sea", LONG], **fields})
    expected = expected_vector("bert", LONG, truncation=True, max_length=length)
    np.testing.assert_allclose(answer.json["data"][1]["embedding"], expected, atol=1e-5)
    assert answer.headers["x-shunter-shortened"] == "cut_texts=1"
    wait_for(lambda: "cut_texts=1" in embedder.log)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            {"input": ["sea", LONG]},
            f"Input 1: The text is longer than this model's window of {WINDOW}",
        ),
        ({"input": [[5, 6, 7]]}, "check_embedding_ctx_length=False"),
        ({"input": [[2, 999, 3]]}, "outside this model's range"),
        ({"input": [[]], "add_special_tokens": False}, "has no tokens"),
        ({"input": []}, "input"),
        ({"input": [1.5]}, "input"),
        ({"input": [{"text": "sea"}]}, "input"),
        ({"input": ["a"] * 10_001}, "more than 10,000 texts"),
        ({}, "input"),
        ({"input": "a", "dimensions": 33}, "have 32 dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "prompt_name": "query"}, "prompts are: none"),
        ({"input": "a", "input_type": "query"}, "name no prompts"),
        ({"input": "a", "truncate": "START"}, "truncate"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ({"input": "a", "instruction": "Find"}, "instruction is not supported"),
        ({"input": "a", "late_chunking": True}, "late_chunking is not supported"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        ({"input": "a", "truncation_direction": "left"}, "truncation_direction is not supported"),
    ],
)
def test_a_bad_embedding_request_is_refused_with_its_cause(embedder, body, message):
    answer = embedder.post("/v1/embeddings", body)
    assert answer.status == 400 and message in answer.json["error"]["message"]


def test_what_is_cut_off_is_not_read(embedder):
    unreadable = "the sea " * 5000 + "-" * 300_000
    found = vectors(embedder, input=[unreadable, "the sea " * WINDOW], truncate=True)
    assert np.array_equal(*found)


def test_more_texts_than_the_queue_holds_are_answered_beside_other_callers(embedder):
    expected = vectors(embedder, input=TEXTS[:3])
    with ThreadPoolExecutor(4) as callers:
        counts = 400, 1, 20, 100
        found = callers.map(lambda count: vectors(embedder, input=TEXTS[:3] * count), counts)
        for count, each in zip(counts, found, strict=True):
            assert np.array_equal(each, np.tile(expected, (count, 1)))


def test_hanging_up_stops_the_work(embedder):
    def finished():
        return embedder.engine()["total_steps"]

    before, served = finished(), embedder.get("/health").json["requests_served"]
    with closing(embedder.send("POST", "/v1/embeddings", {"input": ["no " * 150] * 3000})):
        wait_for(lambda: finished() > before)
    wait_for(lambda: "disconnected=True" in embedder.log)
    embedder.wait_until_idle()
    assert embedder.get("/health").json["requests_served"] == served


def test_other_tasks_routes_say_what_this_model_does(embedder, reranker):
    assert "use /v1/embeddings" in embedder.post("/v1/chat/completions", {}).text
    assert "use /v1/rerank" in reranker.post("/v1/embeddings", {}).text
    for server, capability in (embedder, "embeddings"), (reranker, "reranking"):
        assert server.get("/v1/models").json["data"][0]["capabilities"] == [capability]
        assert server.get("/openapi.json").status == 200


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_back_best_first(reranker, path):
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    reply = reranker.post(path, {"model": "any", "query": QUERY, "documents": documents}).json
    expected = [1 / (1 + np.exp(-logit(QUERY, each))) for each in DOCUMENTS]
    assert reply["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(expected[i], abs=1e-5),
            "document": {"text": DOCUMENTS[i]},
        }
        for i in np.argsort(expected)[::-1]
    ]


def test_top_n_keeps_the_best_and_ties_keep_their_order(reranker):
    body = {"query": QUERY, "documents": ["sea"] * 5, "top_n": 2, "return_documents": False}
    results = reranker.post("/v1/rerank", body).json["results"]
    assert [(each["index"], len(each)) for each in results] == [(0, 2), (1, 2)]
    assert reranker.post("/v1/rerank", {"query": QUERY, "documents": []}).json["results"] == []


@pytest.mark.parametrize("words", [(5, 300), (300, 5), (150, 150), (120, 140), (140, 120)])
def test_a_pair_is_cut_as_transformers_cuts_it(reranker, words):
    query, document = "sea " * words[0], "no " * words[1]
    body = {"query": query, "documents": [document], "raw_scores": True}
    assert reranker.post("/v1/rerank", body).json["error"]["code"] == "context_length_exceeded"
    (found,) = reranker.post("/v1/rerank", {**body, "truncate": True}).json["results"]
    expected = logit(query, document, truncation=True, max_length=WINDOW)
    assert found["relevance_score"] == pytest.approx(expected, abs=2e-5)


def test_a_separator_in_a_document_is_plain_text(reranker):
    body = {"query": QUERY, "documents": ["a [SEP] b"], "raw_scores": True}
    (found,) = reranker.post("/v1/rerank", body).json["results"]
    assert found["relevance_score"] == pytest.approx(logit(QUERY, "a [ sep ] b"), abs=2e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": [{"text": "a", "title": "b"}]}, 'only "text"'),
        ({"documents": "sea"}, "documents"),
        ({"query": None}, "query"),
        ({"instruction": "Judge"}, "takes none"),
        ({"normalize": False}, "normalize is not supported"),
        ({"rank_fields": ["title"]}, "rank_fields is not supported"),
        ({"use_activation": False}, "use_activation is not supported"),
    ],
)
def test_a_bad_rerank_request_is_refused_with_its_cause(reranker, fields, message):
    answer = reranker.post(
        "/v1/rerank", json.dumps({"query": "a", "documents": ["b"], **fields}).encode()
    )
    assert answer.status == 400 and message in answer.json["error"]["message"]


def test_a_language_model_loses_only_the_end_of_its_document():
    with LLM(tiny_encoder("qwen3-reranker"), task="rerank") as llm:
        short, long = " ".join("abc"), " ".join("abcdefgh" * 80)
        assert llm.rerank(QUERY, [long], max_tokens_per_doc=3) == llm.rerank(QUERY, [short])
        with pytest.raises(RequestError, match="longer than this model's window"):
            llm.rerank(QUERY, [long])
        with pytest.raises(RequestError, match="query leaves no room"):
            llm.rerank(long, [short], truncate=True)
