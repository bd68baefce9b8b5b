"""No character of an answer cuts an event in two, for a client that splits as Python does."""

import json
import sys

import pytest
import requests

from shunter.http.encoding import dump
from tests.router.support import CHAT, route, stand_in

BREAKS = "".join(c for c in map(chr, range(sys.maxunicode + 1)) if len(f"a{c}b".splitlines()) > 1)
TEXT = "\x85\u2028\u2029Å公"
"""The last two end in the byte that Latin-1 reads as U+0085."""
FORCED = {"type": "string", "const": TEXT}
MESSAGES = [{"role": "user", "content": "d"}]


def events(server, path, body):
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(server.url + path, json=body | {"stream": True}, stream=True)
        assert response.status_code == 200, response.text
        lines = list(response.iter_lines(decode_unicode=True))
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_json_stays_on_one_line_and_means_the_same():
    value = {BREAKS: [f"\\{each}" for each in BREAKS], "kept": "Å公…"}
    (line,) = dump(value).decode().splitlines()
    assert json.loads(line) == value
    assert "Å公…" in line


def test_a_raw_stream_and_a_socket(tiny):
    body = {"prompt": "d", "structured_outputs": {"choice": [TEXT]}, "max_tokens": 60}
    assert "".join(e["choices"][0]["text"] for e in events(tiny, "/v1/completions", body)) == TEXT
    with tiny.socket() as socket:
        socket.send(json.dumps(body))
        frames = [socket.recv(30)]
        while not json.loads(frames[-1]).get("done"):
            frames.append(socket.recv(30))
    assert "".join(json.loads(frame)["choices"][0]["text"] for frame in frames) == TEXT
    assert all(frame.splitlines() == [frame] for frame in frames)


@pytest.mark.parametrize(
    ("path", "body", "piece"),
    [
        (
            CHAT,
            {
                "messages": MESSAGES,
                "response_format": {"type": "json_schema", "json_schema": {"schema": FORCED}},
            },
            lambda event: event["choices"][0]["delta"].get("content"),
        ),
        (
            "/v1/messages",
            {
                "messages": MESSAGES,
                "max_tokens": 60,
                "output_config": {"format": {"type": "json_schema", "schema": FORCED}},
            },
            lambda event: event.get("delta", {}).get("text"),
        ),
        (
            "/v1/responses",
            {"input": "d", "text": {"format": {"type": "json_schema", "schema": FORCED}}},
            lambda event: event.get("delta"),
        ),
    ],
    ids=["chat", "messages", "responses"],
)
def test_each_dialects_stream(tiny, path, body, piece):
    assert json.loads("".join(filter(None, map(piece, events(tiny, path, body))))) == TEXT


def test_the_router_escapes_what_another_make_of_engine_sends_raw():
    event = {"choices": [{"delta": {"content": TEXT}}]}
    raw = f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
    cut = raw.index("\u2028".encode()) + 1
    fault = {"error": {"type": "server_error", "message": TEXT}}
    chunks = [raw[:cut], raw[cut:], f"data: {json.dumps(fault)}\n\n".encode()]
    with stand_in({CHAT: lambda _: chunks}) as other, route([other]) as router:
        assert events(router, CHAT, {"messages": MESSAGES}) == [event, fault]
