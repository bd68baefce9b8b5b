"""The router as a client meets it."""

import base64
import json
import subprocess
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from shunter.router import app
from shunter.server.routes import control, decisions, generation, tokens
from tests.cli.support import shunter
from tests.router.support import CHAT, chat, decision, engine, metric, route, stand_in
from tests.support.server import wait_for

ENDLESS = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "n": 16}


def running(engines):
    return sum(metric(each, "vllm:num_requests_running") for each in engines)


def test_the_openai_client_gets_an_engines_own_answer(router, engines):
    request = chat("Hello", model="gpt-4", seed=3, max_tokens=24)
    direct = engines[0].openai.chat.completions.create(**request).choices[0].message.content
    assert router.openai.chat.completions.create(**request).choices[0].message.content == direct
    chunks = router.openai.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == direct


def test_every_post_route_of_an_engine_is_the_routers_too_with_room_for_its_bodies():
    def limits(*modules):
        routes = [route for module in modules for route in module.router.routes]
        posts = [route for route in routes if "POST" in getattr(route, "methods", ())]
        return {post.path: post.dependencies[-1].dependency.limit for post in posts}

    ours, theirs = limits(app), limits(control, decisions, generation, tokens)
    assert len(theirs) > 10
    assert [path for path, limit in theirs.items() if ours[path] < limit] == []


def test_an_image_beyond_the_limit_on_text_is_passed_on_and_weighs_little():
    url = "data:image/png;base64," + base64.encodebytes(bytes(13 << 20)).decode()
    body = chat([{"type": "image_url", "image_url": {"url": url}}])
    with stand_in({CHAT: lambda _: {}}) as other, route([other]) as router:
        first, again = (router.post(CHAT, body) for _ in range(2))
    assert (first.status, decision(first)["prompt"]) == (200, "text")
    assert 0 < int(decision(again)["cached"]) < 100
    assert next(sent for path, _, sent in other.requests if path == CHAT) == body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"model": "gpt-4", "prompt": "Hello"}),
        ("/detokenize", {"tokens": [70, 71]}),
        ("/v1/chat/completions/render", chat("Hello")),
        (CHAT, {"messages": 7}),
        ("/v1/completions", {"prompt": [[]], "stream": True}),
    ],
)
def test_replies_and_refusals_are_the_engines(router, engines, path, body):
    direct, routed = engines[0].post(path, body | {"model": None}), router.post(path, body)
    assert (routed.status, routed.json) == (direct.status, direct.json)


def test_models_are_merged_with_aliases_and_checked(router):
    models = {model.id: model for model in router.openai.models.list()}
    assert list(models) == ["wagon", "gpt-4"]
    assert router.openai.models.retrieve("gpt-4").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="The router has wagon"):
        router.openai.chat.completions.create(**chat("Hello", model="barge"))
    assert router.post(CHAT, chat("Hello", model=["wagon"])).status == 404


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnection_stops_the_engine(router, engines, stream):
    generated = lambda: sum(metric(e, "vllm:generation_tokens_total") for e in engines)  # noqa: E731
    before = generated()
    with closing(router.send("POST", "/v1/completions", ENDLESS | {"stream": stream})):
        wait_for(lambda: running(engines))
    wait_for(lambda: not running(engines))
    assert generated() - before < 16 * 2000
    wait_for(lambda: not metric(router, "shunter_router_backend_requests"))


def test_a_stream_can_be_cancelled_by_its_id(router):
    request = chat("Once", model="wagon", max_tokens=2000, n=16, extra_body={"ignore_eos": True})
    chunks = router.openai.chat.completions.create(**request, stream=True)
    assert router.post(f"/v1/cancel/{next(chunks).id}").json["status"] == "ok"
    assert sum(1 for _ in chunks) < 16 * 1000


def test_a_purge_reaches_every_engine(router, engines):
    for each in engines:
        each.post(CHAT, chat("A long enough question to fill a block or two of the cache."))
    held = sum(each.get("/v1/cache/stats").json["prefix_cached_blocks"] for each in engines)
    assert router.post("/v1/cache/purge").json["purged_blocks"] == held > 0


def test_websocket_requests_are_answered_in_turn(router, engines):
    request = {"prompt": "Once", "max_tokens": 6, "temperature": 0}
    expected = engines[0].post("/v1/completions", request).json["choices"][0]["text"]
    with router.socket() as socket:
        socket.send("{")
        socket.send(json.dumps(request))
        assert "error" in json.loads(socket.recv())
        frames = [json.loads(socket.recv())]
        while not frames[-1].get("done"):
            frames.append(json.loads(socket.recv()))
    assert "".join(frame["choices"][0]["text"] for frame in frames) == expected


def test_the_router_has_its_own_key_and_limits():
    with (
        engine("--api-key", "inner") as locked,
        route(
            [locked], "--api-key", "outer", "--backend-api-key", "inner", "--rate-limit", "2"
        ) as router,
    ):
        assert router.post(CHAT, chat("Hi"), {"Authorization": "Bearer inner"}).status == 401
        assert "backends" not in router.get("/health").json
        keyed = [router.post(CHAT, chat("Hi"), {"x-api-key": "outer"}) for _ in range(3)]
        assert [answer.status for answer in keyed] == [200, 200, 429]


def test_callers_keep_their_own_caches_behind_the_routers_key():
    with engine("--api-key", "in") as locked, route([locked], "--backend-api-key", "in") as router:

        def cached(key):
            answer = router.post(CHAT, chat("The wagons are waiting. " * 9), {"x-api-key": key})
            return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [cached(key) for key in "aab"] == [False, True, False]


@pytest.mark.parametrize("seed", [None, -1, 2**32 - 1])
def test_a_stream_with_a_random_seed_is_given_one_that_can_be_repeated(seed):
    with stand_in({CHAT: lambda _: [b"data: [DONE]\n\n"]}) as other, route([other]) as router:
        router.post(CHAT, chat("Hi", stream=True, seed=seed))
    (body,) = (body for _, _, body in other.requests if body.get("stream"))
    assert 0 <= body["seed"] < 2**31


def test_events_are_passed_on_as_they_come_with_the_query_and_headers():
    first_read = threading.Event()

    def slow(body):
        yield b"event: one\ndata: {}\n\n"
        assert first_read.wait(30)
        yield b"event: two\ndata: {}\n\n"

    with stand_in({"/v1/messages": slow}) as other, route([other]) as router:
        headers = {"anthropic-version": "2023-06-01", "X-Request-Id": "r-1"}
        with closing(
            router.send("POST", "/v1/messages?beta=true", {"stream": True}, headers)
        ) as call:
            response = call.getresponse()
            assert response.readline() == b"event: one\n"
            first_read.set()
            assert response.read() == b"data: {}\n\nevent: two\ndata: {}\n\n"
    assert response.headers["x-request-id"] == "r-1"
    assert decision(response)["prompt"] == "text"
    received = next(sent for path, sent, _ in other.requests if path == "/v1/messages?beta=true")
    assert all(received[name] == value for name, value in headers.items())


def test_an_engine_is_told_the_callers_address_after_any_that_it_claims():
    with stand_in({CHAT: lambda _: {}}) as other, route([other]) as router:
        caller = HTTPConnection("127.0.0.1", router.port, source_address=("127.0.0.7", 0))
        with closing(caller):
            caller.request("POST", CHAT, "{}", {"X-Forwarded-For": "127.0.0.9"})
            assert caller.getresponse().status == 200
    received = next(sent for path, sent, _ in other.requests if path == CHAT)
    assert received["x-forwarded-for"] == "127.0.0.9, 127.0.0.7"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "name the engines"),
        (["--static-backends", "127.0.0.1:1"], "must be a URL"),
        (
            ["--static-backends", "http://127.0.0.1:1", "--static-models", "a,b"],
            "1 back ends but 2",
        ),
        (
            ["--static-backends", "http://127.0.0.1:1", "--tokenizer", "./no/such/folder"],
            "not exist",
        ),
    ],
)
def test_bad_flags_stop_the_start(flags, complaint):
    result = shunter("route", "--port", 0, *flags)
    assert result.returncode == 1
    assert complaint in result.stderr


def test_the_router_imports_no_kernels():
    script = "import sys, shunter.cli.commands.route; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"shunter.backends.cpu._native", "shunter.models", "torch", "ray"} & set(modules)
