"""Two models, and memory for only one of them."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.supervisor.support import family, is_running, several, state, statuses, wait_until
from tests.support.models import tiny_gguf
from tests.support.server import ENDLESS, SHUNTER, TINY, launch, wait_for

MEMORY_MB = 700
MODELS = {"a": TINY, "b": tiny_gguf("qwen3")}
LONG = {"prompt": [n % 50 + 5 for n in range(200)], "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {"memory-mb": MEMORY_MB, "cache-dir": "cache", "models": MODELS}
    with several(tmp_path_factory.mktemp("turns"), config) as running:
        yield running


def complete(server, model, seed=0, stream=False):
    body = {"model": model, "prompt": "the sea", "max_tokens": 12, "logprobs": 0, "seed": seed}
    answer = server.post("/v1/completions", body | {"stream": stream})
    assert answer.status == 200, answer.text
    replies = answer.events if stream else [answer.json]
    assert {(each["model"]) for each in replies} == {model}
    parts = [choice["logprobs"] for each in replies for choice in each["choices"]]
    logprobs = [value for part in filter(None, parts) for value in part["token_logprobs"]]
    return replies[0]["system_fingerprint"], logprobs


def test_200_requests_that_alternate_in_bursts_succeed_unchanged_within_the_budget(server):
    expected = {
        (model, seed): complete(server, model, seed) for model in MODELS for seed in range(5)
    }
    asked = [("ab"[index // 25 % 2], index % 5) for index in range(200)]
    done, samples = threading.Event(), []

    def watch():
        while not done.wait(0.1):
            held = [status.get("memory_mb", 0) for status in statuses(server).values()]
            samples.append((sum(family(server).values()) >> 10, min(held)))

    with ThreadPoolExecutor(41) as pool:
        watching = pool.submit(watch)
        answers = [pool.submit(complete, server, *each, n % 2 == 1) for n, each in enumerate(asked)]
        try:
            assert [answer.result() for answer in answers] == [expected[each] for each in asked]
        finally:
            done.set()
        watching.result()
    assert max(resident for resident, _ in samples) <= MEMORY_MB
    assert {lesser for _, lesser in samples} == {0}
    assert server.log.count("a is unloaded") >= 2


def test_a_model_that_comes_back_finds_its_prompts_on_disk(server):
    def cached():
        usage = server.post("/v1/completions", LONG | {"model": "a"}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 0
    complete(server, "b")
    assert state(server, "a") == "unloaded"
    assert cached() == 192


def test_a_model_finishes_what_it_has_and_carries_on_if_the_other_is_no_longer_wanted(server):
    pid = statuses(server)["a"]["pid"]
    with closing(
        server.send("POST", "/v1/completions", ENDLESS | {"model": "a", "stream": True})
    ) as busy:
        reply = busy.getresponse()
        with closing(server.send("POST", "/models/load", {"model": "b"})):
            wait_until(server, "b", "loading")
            held = server.send("POST", "/v1/tokenize", {"model": "a", "text": "sea"})
            wait_for(lambda: 'waiting{model_name="a"} 1' in server.get("/metrics").text)
            assert reply.readline().startswith(b"data: {")
        with closing(held):
            assert held.getresponse().status == 200
    assert (statuses(server)["a"]["pid"], state(server, "b")) == (pid, "unloaded")


def test_killing_the_parent_leaves_no_child(server):
    with closing(
        server.send("POST", "/v1/completions", ENDLESS | {"model": "a", "stream": True})
    ) as busy:
        busy.getresponse()
        processes = family(server)
        assert len(processes) == 3  # The third is the spare.
        server.process.kill()
        wait_for(lambda: not any(map(is_running, processes)))


def test_a_request_that_waits_for_a_load_is_answered_despite_sigterm():
    with launch("serve", TINY, "--idle-seconds", 60, "--port", 0) as server:
        assert server.get("/v1/models/anything").status == 404
        body = {"model": "anything", "prompt": "sea", "max_tokens": 2}
        with closing(server.send("POST", "/v1/completions", body)) as link:
            wait_for(lambda: state(server, str(TINY)) != "unloaded")
            processes = family(server)
            server.process.send_signal(signal.SIGTERM)
            assert link.getresponse().status == 200
        assert server.process.wait(60) == 0
        assert not any(map(is_running, processes))
        assert "Traceback" not in server.log


def test_ctrl_c_ends_a_start_that_is_waiting_for_a_models_files(tmp_path):
    os.mkfifo(template := tmp_path / "template")
    patient = "import shunter.supervisor.supervisor as s; s.SURVEY_SECONDS = 600; " + SHUNTER[-1]
    flags = ["--idle-seconds", "60", "--port", "0", "--chat-template", template]
    with subprocess.Popen([*SHUNTER[:-1], patient, "serve", TINY, *flags]) as server:
        try:
            with template.open("wb", buffering=0) as pipe:  # This waits for the child to open it.
                server.send_signal(signal.SIGINT)
                assert server.wait(60) == 0
                with pytest.raises(BrokenPipeError):
                    pipe.write(b"The child has gone too.")
        finally:
            server.kill()
