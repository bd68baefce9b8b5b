"""The routes that vllm-i64's SDK and website use, and the metrics that routers read."""

import json
from contextlib import closing

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

from tests.support.server import ENDLESS, GREEDY, TINY, serve


def reference_request(case):
    return {"prompt": case["prompt"], "max_tokens": len(case["greedy_ids"]), **GREEDY}


def test_a_batch_of_requests_keeps_its_order(tiny, expected):
    cases = list(expected["cases"].values())
    served = tiny.get("/health").json["requests_served"]
    reply = tiny.post("/v1/batch", {"requests": [*map(reference_request, cases)]}).json
    texts = [(item["index"], item["result"]["choices"][0]["text"]) for item in reply["responses"]]
    assert texts == list(enumerate(case["greedy_text"] for case in cases))
    assert tiny.get("/health").json["requests_served"] == served + len(cases)


def test_the_sdks_batch_of_prompts(tiny):
    reply = tiny.post("/v1/batch", {"prompts": ["d", "d"], "max_tokens": 1, "temperature": 0}).json
    assert [result["choices"][0]["text"] for result in reply["results"]] == ["erry", "erry"]


def test_a_batchs_other_fields_apply_to_the_requests_that_leave_them_out(tiny):
    items = [{"prompt": "d"}, {"prompt": "d", "max_tokens": 3}]
    reply = tiny.post("/v1/batch", {"requests": items, "max_tokens": 1, **GREEDY}).json
    assert [each["result"]["usage"]["completion_tokens"] for each in reply["responses"]] == [1, 3]


@pytest.mark.parametrize(
    "body", [{"requests": [{"prompt": "d", "stream": True}]}, {"prompts": ["d"], "stream": True}]
)
def test_a_batch_cannot_stream(tiny, body):
    answer = tiny.post("/v1/batch", body)
    assert (answer.status, answer.json["error"]["param"]) == (400, "stream")


def test_a_batch_answers_conversations_as_their_own_route_does(tiny, expected):
    conversations, shared = [case["messages"] for case in expected["chat"]], {"seed": 1, "n": 2}
    chats = [{"messages": each, "max_tokens": 6, **shared} for each in conversations]
    alone = [tiny.post("/v1/chat/completions", chat).json["choices"] for chat in chats]

    body = {"conversations": conversations, "max_tokens": 6, **shared}
    assert [result["choices"] for result in tiny.post("/v1/batch", body).json["results"]] == alone
    raw, *mixed = tiny.post("/v1/batch", {"requests": [{"prompt": "d"}, *chats]}).json["responses"]
    assert raw["result"]["object"] == "text_completion"
    assert [response["result"]["choices"] for response in mixed] == alone
    answer = tiny.post("/v1/batch", {"prompts": ["d"], **body})
    assert (answer.status, answer.json["error"]["param"]) == (400, "conversations")


BAD_CHATS = [{"messages": []}, {"messages": [{"content": "d"}], "prompt": "d"}]


@pytest.mark.parametrize(
    "bad", [{"prompt": "d", "max_tokens": 2048}, {"prompt": [512]}, {}, 7, *BAD_CHATS]
)
def test_one_bad_item_fails_the_whole_batch(tiny, bad):
    answer = tiny.post("/v1/batch", {"requests": [ENDLESS, bad]})
    assert answer.status == 400
    assert answer.json["error"]["message"].startswith("Request 1: ")
    tiny.wait_until_idle()


def test_the_limit_on_log_probabilities_counts_a_whole_batch(tiny):
    # The stop string ends it at once. The limit counts what it could return, 2,688,000.
    item = {"prompt": "d", "max_tokens": 2000, "n": 64, "logprobs": 20, "stop": "erry", **GREEDY}
    assert tiny.post("/v1/batch", {"requests": [item]}).status == 200
    answer = tiny.post("/v1/batch", {"requests": [item, item]})
    assert (answer.status, answer.json["error"]["param"]) == (400, "logprobs")


def test_a_socket_answers_in_turn_and_survives_bad_frames(tiny, expected):
    case = expected["cases"]["short"]
    with tiny.socket() as socket:
        for frame in ("{", json.dumps({"prompt": "d", "max_tokens": 2048})):
            socket.send(frame)
        for _ in range(2):
            socket.send(json.dumps(reference_request(case)))
        codes = [json.loads(socket.recv())["error"]["code"] for _ in range(2)]
        assert codes == ["invalid_json", "context_length_exceeded"]
        for _ in range(2):
            text = ""
            while not (frame := json.loads(socket.recv())).get("done"):
                assert frame["object"] == "text_completion.chunk"
                text += frame["choices"][0]["text"]
            assert text == case["greedy_text"]
            assert (frame["choices"][0]["text"], frame["choices"][0]["finish_reason"]) == (
                "",
                "length",
            )


def test_a_text_or_a_chat_is_tokenised_as_the_reference_does(tiny, expected):
    text, chat = expected["tokenizer"][0], expected["chat"][1]
    reply = tiny.post("/v1/tokenize", {"text": text["text"]}).json
    assert reply == {"tokens": text["ids"], "count": len(text["ids"])}
    both = {"text": "x", "messages": chat["messages"]}
    assert tiny.post("/v1/tokenize", both).json["tokens"] == chat["prompt_ids"]
    assert tiny.post("/v1/tokenize", {}).status == 400


def test_a_reply_is_cancelled_by_its_id(tiny):
    with closing(tiny.send("POST", "/v1/completions", ENDLESS | {"stream": True})) as connection:
        events = (
            json.loads(line[6:]) for line in connection.getresponse() if line[:7] == b"data: {"
        )
        reply_id = next(events)["id"]
        assert tiny.post(f"/v1/cancel/{reply_id}").json == {"status": "ok", "cancelled": reply_id}
        reasons = [event["choices"][0]["finish_reason"] for event in events]
    assert [reason for reason in reasons if reason] == ["cancelled"] * ENDLESS["n"]
    assert tiny.post("/v1/cancel/unknown").status == 200


def test_purging_empties_the_prefix_cache(tiny):
    body = {"prompt": [9] * 40, "max_tokens": 1}
    tiny.post("/v1/completions", body)
    cached = tiny.get("/v1/cache/stats").json["prefix_cached_blocks"]
    assert tiny.post("/v1/cache/purge").json == {"status": "ok", "purged_blocks": cached}
    usage = tiny.post("/v1/completions", body).json["usage"]
    assert cached >= 2
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0


def test_experts_are_the_references_routes(tiny, expected):
    case = expected["cases"]["short"]
    reply = tiny.post("/v1/completions", reference_request(case)).json
    report = tiny.get(f"/v1/experts?id={reply['id']}").json
    routes = load_file(TINY / "expected.safetensors")["short.routes"]
    start, count = len(case["prompt_ids"]), report["total_tokens"]
    generated = routes[:, start : start + count]
    counts = np.bincount(generated.ravel(), minlength=4)
    shares = (counts / counts.sum()).round(4)
    assert count == len(case["greedy_ids"]) - 1, "the last token never passes through the model"
    assert report | {"counts_by_layer": None} == {
        "num_experts": 4,
        "num_layers": 3,
        "top_k": 2,
        "active": False,
        "total_tokens": count,
        "total_activations": count * 3 * 2,
        "counts": counts.tolist(),
        "counts_by_layer": None,
        "distribution": shares.tolist(),
        "imbalance": round(shares.max() - shares.min(), 4),
        "latest": {
            "token_id": case["greedy_ids"][count - 1],
            "routes": [{"layer": i, "experts": e} for i, e in enumerate(generated[:, -1].tolist())],
        },
    }


def test_a_dense_model_has_no_experts(smol):
    answer = smol.get("/v1/experts")
    assert (answer.status, answer.json) == (400, {"error": "This model has no experts."})


def test_the_model_is_described(tiny):
    (entry,) = tiny.get("/v1/models").json["data"]
    details = tiny.get("/v1/models/tiny").json
    config = json.loads((TINY / "config.json").read_text())
    assert entry.items() <= details.items()
    assert (entry["owned_by"], entry["architecture"]) == ("Pacific-i64", "token-routed")
    assert details["config"].items() <= (config | {"head_dim": 32}).items()
    assert details["config"]["mlp_type"] == "token_routed"
    assert details["engine"]["max_seq_len"] == 2048
    missing = tiny.get("/v1/models/other")
    assert (missing.status, missing.json["error"]["type"]) == (404, "not_found_error")
    assert tiny.get("/").json["model"] == "tiny"


def test_status_routes_count_whole_and_streamed_requests():
    with serve(TINY, "--served-model-name", 'a "name"\n', "--max-kv-blocks", "128") as server:
        fresh = server.get("/health").json
        assert fresh["latency"] == {"p50_ms": 0, "p95_ms": 0, "p99_ms": 0, "count": 0}
        assert "perf" not in fresh["engine"]
        assert server.get("/v1/experts").json["latest"] is None
        for stream in (False, True):
            body = {"prompt": [9] * 20, "max_tokens": 5, "ignore_eos": True, "stream": stream}
            server.post("/v1/completions", body)
        health, metrics, monitor = (
            server.get(p).json for p in ("/health", "/v1/metrics", "/v1/monitor")
        )
        families = text_string_to_metric_families(server.get("/metrics").text)

    assert (health["status"], health["checks"]["gpu"]) == ("ok", "not_available")
    assert health["queue"] == {"pending": 0, "running": 0, "active_requests": 0}
    assert health["cache"] == {"cached_entries": 0, "max_size": 0}
    assert metrics["usage"] == {"prompt_tokens": 40, "completion_tokens": 10, "requests": 2}
    assert (
        metrics["latency"]["/v1/completions"]["count"]
        == metrics["latency"]["overall"]["count"]
        == 2
    )
    assert monitor["engine"]["total_tokens_generated"] == 10
    assert (monitor["kv_cache"]["num_blocks"], monitor["kv_cache"]["usage_pct"]) == (128, 0)
    assert monitor["perf"]["tok_per_s"] > 0

    samples = {s.name.removeprefix("vllm:"): s for family in families for s in family.samples}
    assert {sample.labels["model_name"] for sample in samples.values()} == {'a "name"\n'}
    assert samples["cache_config_info"].labels["num_gpu_blocks"] == "128"
    wanted = {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "gpu_cache_usage_perc": 0,
        "gpu_prefix_cache_hit_rate": 0.4,
        "gpu_prefix_cache_hits_total": 16,
        "gpu_prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 16,
        "prefix_cache_queries_total": 40,
        "prompt_tokens_total": 40,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "num_preemptions_total": 0,
        "request_prompt_tokens_sum": 40,
        "request_generation_tokens_sum": 10,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        **{f"request_{phase}_time_seconds_count": 2 for phase in ("queue", "prefill", "decode")},
    }
    assert {name: samples[name].value for name in wanted} == wanted
    assert samples["inter_token_latency_seconds_count"].value > 0
