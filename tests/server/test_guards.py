"""Keys, origins, rates and overload."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from starlette.datastructures import Headers
from websockets.exceptions import InvalidStatus

from shunter.http.errors import ApiError
from shunter.http.guards import Guards, identify
from shunter.http.settings import ServerSettings
from tests.support.server import ENDLESS, GREEDY, TINY, serve, wait_for

KEY = {"Authorization": "Bearer s3cret-key"}
FRIEND = "https://friend.example"
SHORT = {"prompt": "d", "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded():
    flags = ["--allowed-origins", f"{FRIEND}, https://other.example", "--max-pending", "2"]
    with serve(TINY, *flags, "--log-json", env={"SHUNTER_API_KEY": "s3cret-key"}) as server:
        yield server


def test_the_key_guards_every_route_but_health(guarded):
    paths = guarded.get("/openapi.json", KEY).json["paths"]
    statuses = {
        path: guarded.request(next(iter(paths[path])).upper(), path).status for path in paths
    }
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/ready"}
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.models.list()
    assert guarded.get("/v1/models", {"Authorization": "Bearer s3cret-kéy"}).status == 401
    assert guarded.get("/v1/models", {"x-api-key": "s3cret-key"}).status == 200


def test_the_key_and_the_origins_guard_the_socket(guarded):
    for options, status in (
        ({}, 401),
        ({"additional_headers": KEY, "origin": "https://foe.example"}, 403),
    ):
        with pytest.raises(InvalidStatus) as refusal, guarded.socket(**options):
            pass
        assert refusal.value.response.status_code == status
    with guarded.socket(additional_headers=KEY, origin=FRIEND) as socket:
        socket.send(json.dumps(SHORT))
        assert "choices" in json.loads(socket.recv())


def test_a_preflight_needs_no_key_and_allows_the_sdks_headers(guarded):
    asked = "authorization, x-stainless-os, openai-beta, x-conversation-id"
    headers = {"Origin": FRIEND, "Access-Control-Request-Headers": asked}
    bare = guarded.request("OPTIONS", "/any/path", headers=headers)
    assert (bare.status, bare.text) == (200, "")
    headers["Access-Control-Request-Method"] = "POST"
    answer = guarded.request("OPTIONS", "/any/path", headers=headers)
    assert answer.status == 200
    assert answer.headers["Access-Control-Allow-Origin"] == FRIEND
    assert answer.headers["Access-Control-Allow-Headers"] == asked


def test_only_listed_origins_and_the_servers_own_are_served(guarded):
    foreign = guarded.post("/v1/completions", SHORT, KEY | {"Origin": "https://foe.example"})
    assert (foreign.status, foreign.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert guarded.post("/v1/completions", SHORT, KEY | {"Origin": guarded.url}).status == 200


def test_by_default_it_listens_on_loopback_and_marks_every_reply_to_a_local_page(tiny):
    assert f"Listening on {tiny.url}" in tiny.log
    local = {"Origin": "http://localhost:3000"}
    for answer in (
        tiny.post("/v1/completions", SHORT | {"stream": True}, local),
        tiny.post("/v1/completions", {}, local),
        tiny.get("/nowhere", local),
    ):
        assert answer.headers["Access-Control-Allow-Origin"] == local["Origin"]
        assert answer.headers["Access-Control-Expose-Headers"] == "*"


def test_replies_have_a_date_and_head_works_as_get_does(tiny):
    answer = tiny.request("HEAD", "/health")
    assert (answer.status, answer.text) == (200, "")
    assert answer.headers["Date"].endswith("GMT")


def test_both_conversation_headers_name_the_caller():
    pairs = [("a", "b"), ("a", "c"), ("c", "b"), ("b", "a"), ("a", ""), ("ab", ""), ("a, b", "")]
    sent = [Headers({"x-conversation-id": one, "x-session-id": two}) for one, two in pairs]
    assert len({identify(headers).conversation for headers in sent}) == len(pairs)


def test_max_pending_refuses_work_at_once_but_never_status(guarded):
    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(closing(guarded.send("POST", "/v1/completions", ENDLESS, KEY)))
        wait_for(lambda: guarded.engine()["active_requests"] == 2 * ENDLESS["n"])
        refused = guarded.post("/v1/completions", SHORT | {"stream": True}, KEY)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "5")
        assert refused.json["error"]["type"] == "overloaded_error"
        for path in ("/v1/models", "/v1/metrics", "/v1/monitor", "/v1/experts", "/metrics"):
            assert guarded.get(path, KEY).status == 200
    guarded.wait_until_idle()
    assert guarded.post("/v1/completions", SHORT, KEY).status == 200


def test_a_full_queue_refuses_before_streaming(tiny):
    with closing(tiny.send("POST", "/v1/completions", ENDLESS | {"prompt": ["a"] * 8})):
        wait_for(lambda: tiny.engine()["active_requests"] == 1024)
        refused = tiny.post("/v1/completions", ENDLESS | {"stream": True})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "5")
    tiny.wait_until_idle()


def test_the_log_has_ids_and_timings_but_no_prompt_or_key(guarded):
    headers = KEY | {"X-Request-Id": "trace-1"}
    guarded.post("/v1/completions?private", {"prompt": "private", "top_p": "private"}, KEY)
    answer = guarded.post(
        "/v1/completions", SHORT | {"prompt": "private", "user": "private"}, headers
    )
    assert answer.headers["X-Request-Id"] == "trace-1"
    wait_for(lambda: "trace-1" in guarded.log)
    (line,) = (json.loads(line) for line in guarded.log.splitlines() if "trace-1" in line)
    assert (line["id"], line["status"], line["completion_tokens"]) == (answer.json["id"], 200, 1)
    assert line["ms"] >= line["first_token_ms"]
    assert "private" not in guarded.log
    assert "s3cret" not in guarded.log


def test_forty_requests_share_a_small_engine_and_the_next_is_rate_limited(expected):
    case = expected["cases"]["long"]
    body = {"prompt": case["prompt"], "max_tokens": len(case["greedy_ids"]), **GREEDY}
    flags = ["--max-batch-size", "4", "--max-kv-blocks", "128", "--rate-limit", "40"]
    with serve(TINY, "--dtype", "float32", *flags) as server, ThreadPoolExecutor(40) as pool:
        answers = pool.map(
            lambda i: server.post("/v1/completions", body | {"user": str(i)}), range(40)
        )
        assert [answer.json["choices"][0]["text"] for answer in answers] == [
            case["greedy_text"]
        ] * 40
        assert server.engine()["peak_batch_size"] <= 4
        more = [server.post("/v1/tokenize", {"text": "a"}) for _ in range(40)]
        refused = next(answer for answer in more if answer.status == 429)
        assert refused.headers["Retry-After"] == "60"
        assert refused.json["error"]["type"] == "rate_limit_error"
        assert 429 in [server.post("/infill", {}).status for _ in range(10)]
        assert server.get("/v1/metrics").status == 200


def test_each_address_has_a_bucket_that_refills_in_a_minute():
    now = 0
    gate = Guards(ServerSettings(rate_limit=3), clock=lambda: now)

    def admitted(address):
        for count in range(10):
            try:
                gate.charge(address)
            except ApiError:
                return count
        return None

    assert (admitted("a"), admitted("b")) == (3, 3)
    now = 20
    assert admitted("a") == 1
    now = 1000
    assert admitted("a") == 3
