"""Engines that die, freeze and come back."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.router.support import (
    CHAT,
    Cut,
    cached_tokens,
    chat,
    decision,
    engine,
    metric,
    route,
    stand_in,
    statuses,
    wait_for_events,
    wait_for_index,
)
from tests.support.server import wait_for

LONG = {"model": "wagon", "max_tokens": 600, "extra_body": {"ignore_eos": True}}
KINDS = [{"temperature": 0}, {"seed": 5, "logprobs": True}, {"seed": 6, "n": 2}, {}]


def read_stream(server, request, begun=lambda: None):
    """The choices' events, each choice's in order, and the ids that they came under."""
    events, ids = [], set()
    for chunk in server.openai.chat.completions.create(**request, stream=True):
        events += chunk.choices
        ids.add((chunk.id, chunk.created))
        if len(events) == 10:
            begun()
    return sorted(events, key=lambda choice: choice.index), ids


def test_killing_an_engine_under_load_changes_no_answer_and_it_rejoins(engines):
    survivor = engines[0]
    requests = [chat(f"Story {number}") | LONG | KINDS[number // 2] for number in range(8)]
    begun = threading.Barrier(len(requests) + 1)
    with engine() as victim, route([survivor, victim]) as router, ThreadPoolExecutor(12) as clients:
        whole = [chat(f"Whole {number}", temperature=0) | LONG for number in range(4)]
        streams = [clients.submit(read_stream, router, each, begun.wait) for each in requests]
        replies = [clients.submit(router.openai.chat.completions.create, **each) for each in whole]
        begun.wait()
        victim.process.kill()

        for request, stream in zip(requests, streams, strict=True):
            events, ids = stream.result()
            assert len(ids) == 1
            assert events[-1].finish_reason == "length"
            if request.keys() & {"seed", "temperature"}:
                assert events == read_stream(survivor, request)[0]
        for request, reply in zip(whole, replies, strict=True):
            assert (
                reply.result().choices == survivor.openai.chat.completions.create(**request).choices
            )
        failovers = "shunter_router_failovers_total"
        assert metric(router, failovers, outcome="recovered", backend=victim.url) >= 3
        assert metric(router, failovers, outcome="lost") == 0
        assert router.get("/health").json["status"] == "degraded"

        with engine("--port", victim.port) as restarted:
            wait_for(lambda: router.get("/health").json["status"] == "ok")
            wait_for_events(router)
            assert statuses(router)[victim.url]["indexed_blocks"] == 0
            bodies = [
                chat(f"{number} wagons are waiting at the signal. " * 3) for number in range(4)
            ]
            first = [router.post(CHAT, body) for body in bodies]
            wait_for_index(router, survivor, restarted)
            again = [router.post(CHAT, body) for body in bodies]
            assert victim.url in {decision(answer)["backend"] for answer in first}
            assert all(int(decision(each)["cached"]) == cached_tokens(each) > 0 for each in again)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_other_dialects_are_carried_on_too(engines, path):
    messages = [{"role": "user", "content": "Tell me a story."}]
    body = {"messages": messages, "input": messages, "max_tokens": 800, "max_output_tokens": 800}
    body |= {"temperature": 0, "repetition_penalty": 1, "stream": True}
    with engine() as victim, route([victim, engines[0]], "--routing-logic", "roundrobin") as router:
        while decision(router.post(CHAT, chat("Hi")))["backend"] == victim.url:
            pass
        with closing(router.send("POST", path, body)) as call:
            response = call.getresponse()
            text = b"".join(response.readline() for _ in range(30))
            victim.process.kill()
            text += response.read()
        assert metric(router, "shunter_router_failovers_total", outcome="recovered") == 1
    events, direct = spoken(text.decode()), spoken(engines[0].post(path, body).text)
    assert [(e["type"], e.get("delta")) for e in events] == [
        (e["type"], e.get("delta")) for e in direct
    ]
    assert len({e["item_id"] for e in events if "item_id" in e}) <= 1


def test_a_frozen_engine_loses_its_stream_to_another(engines):
    request = chat("Frozen", seed=1) | LONG | {"max_tokens": 1500}
    timeout = ["--static-backend-health-check-timeout-seconds", "2"]
    with route(engines, *timeout) as router:

        def freeze():
            busy = next(each for each in engines if metric(each, "vllm:num_requests_running"))
            busy.process.send_signal(signal.SIGSTOP)

        try:
            events, _ = read_stream(router, request, freeze)
        finally:
            for each in engines:
                each.process.send_signal(signal.SIGCONT)
        assert metric(router, "shunter_router_failovers_total", outcome="recovered") == 1
    assert events == read_stream(engines[0], request)[0]


def test_an_engine_with_another_fingerprint_does_not_take_over(engines):
    with engine("--quantization", "int8") as other, route([engines[0], other]) as router:
        text = "Only the quantised engine has this in its cache."
        wait_for_events(router)
        other.post(CHAT, chat(text), {"Authorization": "Bearer key"})
        wait_for(lambda: statuses(router)[other.url]["indexed_blocks"])
        with pytest.raises(openai.APIError, match="stopped in mid-answer"):
            read_stream(router, chat(text) | LONG | {"max_tokens": 1900}, other.process.kill)
        assert metric(router, "shunter_router_decisions_total", backend=engines[0].url) == 0


@pytest.fixture(scope="module")
def scripted():
    """Two stand-ins behind a router. Whichever gets a request first plays the first part."""
    with stand_in() as one, stand_in() as two, route([one, two]) as router:

        def play(path, *parts):
            script, bodies = iter(parts), []

            def answer(body):
                bodies.append(body)
                return next(script)

            one.routes[path] = two.routes[path] = answer
            polls = [len(each.requests) for each in (one, two)]
            # After two whole polls, neither is still suspect from an earlier test.
            wait_for(lambda: len(one.requests) > polls[0] + 3 and len(two.requests) > polls[1] + 3)
            return router.post(path, {"stream": True}), bodies

        yield play


def words(name, text, ending=b"data: [DONE]\n\n"):
    for word in text.split():
        chunk = {"id": name, "choices": [{"index": 0, "text": word}]}
        yield b"data: %b\r\n\r\n" % json.dumps(chunk).encode()
    yield ending
    if not ending.endswith(b"\n\n"):
        raise Cut


def spoken(stream):
    lines = [line[6:] for line in stream.split("\n") if line.startswith("data: {")]
    return [json.loads(line) for line in lines]


def test_a_replay_carries_on_under_the_first_id_with_the_same_seed(scripted):
    torn = words("first", "a b", b'data: {"id": "fir')
    answer, bodies = scripted("/v1/completions", torn, words("second", "a b c"))
    assert [(e["id"], e["choices"][0]["text"]) for e in spoken(answer.text)] == [
        ("first", w) for w in "abc"
    ]
    assert answer.text.endswith("data: [DONE]\n\n")
    assert bodies[0] == bodies[1]
    assert isinstance(bodies[0]["seed"], int)


@pytest.mark.parametrize(
    "replay", [lambda: words("2", "a x c"), lambda: words("2", "a"), lambda: 400]
)
def test_a_replay_that_differs_is_an_error_and_never_a_splice(scripted, replay):
    answer, _ = scripted("/v1/completions", words("1", "a b", b"d"), replay())
    *events, last = spoken(answer.text)
    assert [event["choices"][0]["text"] for event in events] == ["a", "b"]
    assert last["error"]["code"] == "backend_lost"


def test_an_engines_own_fault_is_failed_over_and_shown_only_if_it_recurs(scripted):
    fault = b'data: {"error": {"type": "server_error", "message": "Closed"}}\n\ndata: [DONE]\n\n'
    answer, _ = scripted("/v1/completions", words("1", "a", fault), words("2", "a server_error"))
    assert [event["choices"][0]["text"] for event in spoken(answer.text)] == ["a", "server_error"]
    answer, _ = scripted("/v1/completions", words("1", "a", fault), words("2", "a", fault))
    assert [event.get("error", {}).get("message") for event in spoken(answer.text)] == [
        None,
        "Closed",
    ]


def test_a_messages_stream_ends_with_its_own_kind_of_error(scripted):
    answer, _ = scripted("/v1/messages", words("1", "a", b"d"), words("2", "b"))
    assert "event: error\ndata: " in answer.text
    assert spoken(answer.text)[-1]["type"] == "error"


def test_an_overloaded_engine_is_passed_over_until_all_are(scripted):
    answer, _ = scripted("/v1/completions", 503, words("2", "a"))
    assert (answer.status, decision(answer)["failovers"]) == (200, "1")
    assert scripted("/v1/completions", 503, 503)[0].status == 503


def test_shutting_down_lets_a_stream_finish(engines):
    with route(engines) as router:
        body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with closing(router.send("POST", "/v1/completions", body)) as call:
            response = call.getresponse()
            router.process.terminate()
            assert b'"finish_reason":"length"' in response.read()
        assert router.process.wait(30) == 0
        assert "Traceback" not in router.log
