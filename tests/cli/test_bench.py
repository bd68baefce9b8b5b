"""What `shunter bench` sends and reports. How fast anything runs is no matter here."""

import json

import pytest

from tests.cli.support import idle_flags, shunter
from tests.product.terminal import ScriptedServer
from tests.router.support import metric, stand_in
from tests.support.server import TINY, serve

BRIEFLY = ("--rounds", 1, "--json")


def results(done):
    assert done.returncode == 0, done.stderr
    return {each["workload"]: each for each in map(json.loads, done.stdout.splitlines())}


def test_a_model_is_set_beside_the_machines_limits_whatever_key_is_in_the_environment():
    flags = "--only", "prefill,decode", "--profile", "--draft", 3, "--threads", 1
    done = shunter("bench", TINY, *BRIEFLY, *flags, env={"SHUNTER_API_KEY": "for serving"})
    prefill, decode = results(done).values()
    assert (list(prefill["beside"]), list(decode["beside"])) == (["fp32 limit"], ["memory limit"])
    limit, ratio = decode["beside"]["memory limit"]
    assert ratio == decode["tokens_per_second"] / limit
    assert round(sum(decode["profile"].values()), 6) == 1
    assert idle_flags(done.stderr) == {"--api-key", "--draft"}


def test_servers_get_the_same_work_whatever_engine_flags_are_in_the_environment():
    with serve(TINY, "--threads", 1) as ours, serve(TINY, "--threads", 1) as peer:
        flags = "--against", peer.url, "--only", "decode,crowd"
        done = shunter("bench", ours.url, *BRIEFLY, *flags, env={"SHUNTER_THREADS": "2"})
        assert [list(each["beside"]) for each in results(done).values()] == [[peer.url]] * 2
        for server in (ours, peer):
            # A warm-up, one answer alone, and eight together.
            assert metric(server, "vllm:generation_tokens_total") == 8 + 128 + 8 * 96
    assert "has no effect: a running server keeps its own" in done.stderr


def test_a_server_that_sends_its_answer_in_one_event_cannot_be_timed():
    def at_once(body):
        usage = {"prompt_tokens": 1, "completion_tokens": body["max_tokens"]}
        event = json.dumps({"choices": [{"text": "all of it"}], "usage": usage})
        yield f"data: {event}\n\ndata: [DONE]\n\n".encode()

    with stand_in({"/v1/completions": at_once}) as server:
        done = shunter("bench", server.url, "--only", "decode")
    assert done.returncode == 1
    assert done.stderr == f"shunter: {server.url} does not stream, so tokens cannot be timed\n"


@pytest.mark.parametrize(
    ("texts", "flags"), [(["b"], ()), (["a", "b"], ("--model", "b", "--against", "PEER"))]
)
def test_a_servers_text_model_is_measured_or_the_one_that_is_named(texts, flags):
    with ScriptedServer() as server, ScriptedServer() as peer:
        server.cards = [{"id": "e", "capabilities": ["embeddings"]}, *({"id": n} for n in texts)]
        flags = [peer.url if each == "PEER" else each for each in flags]
        done = shunter("bench", server.url, "--only", "decode", *flags)
    assert server.requests[0]["model"] == "b" and f"Measuring b at {server.url}" in done.stderr
    assert (f"Measuring scripted at {peer.url}" in done.stderr) == bool(flags)
