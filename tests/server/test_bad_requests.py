"""Every fault gets a clear 4xx, and harms nobody else."""

import gzip
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
import zstandard

from tests.support.server import GREEDY, TINY, serve

RAW, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {"prompt": "d", "messages": [{"content": "d"}], "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@contextmanager
def canary(server, expected):
    """Asks for a reference continuation again and again. Its bits must never change."""
    case, done = expected["cases"]["short"], threading.Event()
    body = {"prompt": case["prompt"], "max_tokens": 24, "logprobs": 2, **GREEDY}
    first = server.post(RAW, body).json["choices"]
    assert first[0]["text"] == case["greedy_text"]

    def watch():
        while not done.wait(0.1):
            assert server.post(RAW, body).json["choices"] == first

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        watching.result()
    assert server.post(RAW, body).json["choices"] == first


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (RAW, {"prompt": None}, "prompt"),
        (RAW, {"prompt": " \n"}, "prompt"),
        (RAW, {"prompt": []}, "prompt"),
        (RAW, {"prompt": [512]}, "prompt"),
        (RAW, {"prompt": [1, -1]}, "prompt.1"),
        (RAW, {"prompt": ["a"] * 129}, "prompt"),
        (RAW, {"prompt": ["a"] * 9, "n": 128}, "n"),
        (RAW, {"max_tokens": 0}, "max_tokens"),
        (RAW, {"max_tokens": 1.5}, "max_tokens"),
        (RAW, {"temperature": -1}, "temperature"),
        (RAW, {"temperature": "nan"}, "temperature"),
        (RAW, {"top_p": 1.1}, "top_p"),
        (RAW, {"repetition_penalty": 0}, "repetition_penalty"),
        (RAW, {"frequency_penalty": 3}, "frequency_penalty"),
        (RAW, {"n": 129}, "n"),
        (RAW, {"logprobs": 21}, "logprobs"),
        (RAW, {"logprobs": 20, "n": 128, "max_tokens": 2000}, "logprobs"),
        (RAW, {"logit_bias": {"512": 1}}, "logit_bias"),
        (RAW, {"logit_bias": {"a": 1}}, "logit_bias.a"),
        (RAW, {"stop": ["a"] * 65}, "stop"),
        (RAW, {"stop": ["a" * 1025]}, "stop.0"),
        (RAW, {"stop_token_ids": [*range(512)], "min_tokens": 1}, "stop_token_ids"),
        (RAW, {"suffix": "end"}, "suffix"),
        (RAW, {"best_of": 2}, "best_of"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "hello"}, "messages"),
        (CHAT, {"messages": [{}] * 65_537}, "messages"),
        (CHAT, {"messages": [{"role": "pirate"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        (CHAT, {"messages": [{"content": [IMAGE]}]}, "messages.0.content.0"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"guided_regex": "a+", "use_beam_search": True}, "use_beam_search"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(tiny, path, fields, param):
    answer = tiny.post(path, VALID | fields | {"stream": True})
    error = answer.json["error"]
    assert (answer.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error.keys() == {"message", "type", "param", "code"}
    # Agents retry, or shorten their history, when they see these.
    assert not re.search(r"too many tokens|429|50[0234]", error["message"])


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b"[" * 100_000,
        b'{"a":' * 65 + b"1" + b"}" * 65,
    ],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_not_a_shallow_json_object_is_refused(tiny, body):
    answer = tiny.post(CHAT, body)
    assert (answer.status, answer.json["error"]["code"]) == (400, "invalid_json")


def test_a_body_of_a_million_containers_is_refused_unparsed(tiny):
    answer = tiny.post(RAW, b"[" + b"[]," * (1 << 20))
    assert (answer.status, "brackets" in answer.text) == (400, True)


def test_the_size_limit_holds_however_a_body_is_sent(tiny):
    with closing(HTTPConnection("127.0.0.1", tiny.port)) as connection:
        connection.request("POST", RAW, headers={"Content-Length": str((16 << 20) + 1)})
        assert connection.getresponse().status == 413
    fitting = json.dumps(VALID).encode().ljust(16 << 20)
    for body, status in ((fitting, 200), (fitting + b" ", 413)):
        assert tiny.post(RAW, iter([body])).status == status
        assert tiny.post(RAW, gzip.compress(body, 1), {"Content-Encoding": "gzip"}).status == status
        assert (
            tiny.post(RAW, zstandard.compress(body), {"Content-Encoding": "zstd"}).status == status
        )
    for encoding, status in (("gzip", 400), ("zstd", 400), ("br", 415)):
        assert tiny.post(RAW, VALID, {"Content-Encoding": encoding}).status == status


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/v1/messages"])
@pytest.mark.parametrize(
    "bulk", [b'"' + b"a" * (16 << 20) + b'"', b"[" + b"0," * (9 << 20)], ids=len
)
def test_only_images_take_a_chat_past_the_size_limit(tiny, path, bulk):
    answer = tiny.post(path, b'{"messages": [{"role": "user", "content": "d"}], "a": %b}' % bulk)
    assert (answer.status, "Apart from its images" in answer.text) == (413, True)


def test_unknown_routes_and_methods_get_the_envelope(tiny):
    assert tiny.post("/v1/moderations", {}).json["error"]["code"] == "not_found"
    assert "serve it with --task embed" in tiny.post("/v1/embeddings", {}).text
    wrong = tiny.get(CHAT)
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST, OPTIONS")


def test_extreme_but_valid_values_are_served(tiny, expected):
    extremes = {
        "temperature": [5e-324, 1e-40, 1e308],
        "repetition_penalty": [5e-324, 1e-40, 1e308],
        "top_k": [1, 2**63],
        "top_p": [0, 5e-324],
        "min_p": [1],
        "typical_p": [0],
        "seed": [-(2**63), 2**64 - 1],
        "min_tokens": [2**63],
        "logit_bias": [dict.fromkeys(range(512), -100)],
        "stop": [[""], "\x00"],
    }
    with canary(tiny, expected):
        for name, values in extremes.items():
            for value in values:
                for base in ({"temperature": 0}, {"temperature": 1e-30}, {"temperature": 1e30}):
                    body = {
                        "prompt": "the sea",
                        "max_tokens": 3,
                        "logprobs": 1,
                        **base,
                        name: value,
                    }
                    answer = tiny.post(RAW, body)
                    assert answer.status == 200, (body, answer.text)


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_spec(expected, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "15", "--seed", "1", "--no-shrink"]
    options += ["--phases", "fuzzing", "--suppress-health-check", "all"]
    with serve(TINY, "--dtype", "float32", "-c", "64") as server, canary(server, expected):
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.get("/health").json["requests_served"] > 0
        assert "Traceback" not in server.log
    assert re.search(r"[1-9]\d\d+ generated", run.stdout), run.stdout
