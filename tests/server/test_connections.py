"""Clients that wait, leave or fall behind, and a server that stops."""

import json
import signal
import socket
import time
from contextlib import closing

import openai
import pytest

from tests.support.server import ENDLESS, TINY, Answer, serve, wait_for

RAW = "/v1/completions"
LONG_PROMPTS = {"prompt": [[5 + i] * 2000 for i in range(128)], "max_tokens": 1}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("body", [ENDLESS, LONG_PROMPTS], ids=["decoding", "prefilling"])
def test_work_stops_when_the_client_leaves(tiny, body, stream):
    """Either request has more sequences than the batch holds, so some are still queued."""
    before = tiny.engine()
    with closing(tiny.send("POST", RAW, body | {"stream": stream})):
        wait_for(lambda: tiny.engine()["running"])
    tiny.wait_until_idle()
    after = tiny.engine()
    generated = after["total_tokens_generated"] - before["total_tokens_generated"]
    assert generated < 32 * body["max_tokens"]
    assert after["used_blocks"] == 0


def test_work_stops_when_a_socket_closes(tiny):
    before = tiny.engine()["total_tokens_generated"]
    with tiny.socket(max_queue=None) as ws:
        ws.send(json.dumps(LONG_PROMPTS))
        wait_for(lambda: tiny.engine()["running"])
    tiny.wait_until_idle()
    assert tiny.engine()["total_tokens_generated"] - before < 32


def test_a_long_prefill_gets_comments_while_others_are_served(tiny):
    with closing(tiny.send("POST", RAW, LONG_PROMPTS | {"stream": True, "user": "new"})) as link:
        assert link.getresponse().readline() == b": keep-alive\n"
        assert tiny.get("/health").json["queue"]["pending"] > 0
    tiny.wait_until_idle()


def test_a_stream_keeps_flowing_while_a_long_prompt_is_read(tiny):
    flowing = {"prompt": "sea", "max_tokens": 2000, "ignore_eos": True, "seed": 1, "stream": True}
    with closing(tiny.send("POST", RAW, flowing)) as link:
        response = link.getresponse()
        wait_for(lambda: tiny.engine()["running"])
        with closing(tiny.send("POST", RAW, LONG_PROMPTS | {"user": "newer"})):
            wait_for(lambda: tiny.engine()["pending"])
            for _ in zip(range(40), filter(lambda line: b"data:" in line, response), strict=False):
                pass
            assert tiny.engine()["pending"] > 0
    tiny.wait_until_idle()


def test_a_reader_that_falls_far_behind_is_given_up(tiny):
    before = tiny.engine()["total_tokens_generated"]
    body = ENDLESS | {"n": 64, "logprobs": 20, "stream": True}
    with closing(tiny.send("POST", RAW, body)) as connection:
        wait_for(lambda: tiny.engine()["running"])
        tiny.wait_until_idle()
        assert tiny.engine()["total_tokens_generated"] - before < 32 * 2000
        last = Answer(200, None, connection.getresponse().read().decode()).events[-1]
    assert "not read as fast" in last["error"]["message"]


def test_a_connection_is_still_open_after_fifteen_idle_seconds(tiny):
    with closing(tiny.send("GET", "/health")) as connection:
        connection.getresponse().read()
        time.sleep(15.5)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_lets_running_requests_finish():
    body = ENDLESS | {"n": 1, "stream": True, "stream_options": {"include_usage": True}}
    with (
        serve(TINY, "--sse-keep-alive", "0") as server,
        closing(server.send("POST", RAW, body)) as link,
    ):
        response = link.getresponse()
        server.process.terminate()
        wait_for(lambda: refuses_connections(server))
        answer = Answer(200, None, response.read().decode())
        assert answer.events[-1]["usage"]["completion_tokens"] == 2000
        assert "keep-alive" not in answer.text
        assert server.process.wait(30) == 0


def test_a_failure_after_the_headers_is_an_error_event():
    with serve(TINY, "--drain-seconds", "0.1") as server:
        fields = {"messages": [{"content": "sea"}], "stream": True, "extra_body": ENDLESS}
        stream = server.openai.chat.completions.create(model="any", **fields)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="The engine has been closed"):
            list(stream)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_second_signal_exits_at_once():
    with serve(TINY) as server, closing(server.send("POST", RAW, ENDLESS)):
        wait_for(lambda: server.engine()["running"])
        server.process.terminate()
        wait_for(lambda: refuses_connections(server))
        server.process.terminate()
        assert server.process.wait(10) == 128 + signal.SIGTERM
