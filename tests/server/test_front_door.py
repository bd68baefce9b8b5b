"""Browsers, Java's client and wrong base URLs, which an engine and a router meet alike."""

import http.client
import json
import socket
from contextlib import closing

import anthropic
import openai
import pytest
from websockets.exceptions import InvalidStatus

from shunter.http.heads import MAX_PIPELINED
from tests.router.support import route
from tests.support.server import ENDLESS, wait_for

SHORT = {"prompt": "d", "max_tokens": 1}
FOE = "https://other.example"
JAVA = {
    "Connection": "Upgrade, HTTP2-Settings",
    "HTTP2-Settings": "AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAAAAYABgAA",
    "Upgrade": "h2c",
}


@pytest.fixture(scope="module", params=["engine", "router"])
def front(request, tiny):
    if request.param == "engine":
        yield tiny
    else:
        with route([tiny]) as router:
            yield router


def connect(front):
    return socket.create_connection(("127.0.0.1", front.port), timeout=60)


def head(path, headers):
    lines = (f"{name}: {value}\r\n" for name, value in {"Host": "localhost", **headers}.items())
    return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def read_reply(link):
    with closing(http.client.HTTPResponse(link)) as response:
        response.begin()
        return response.status, response.read()


def test_a_foreign_page_is_refused_everywhere_with_the_flag_to_add(front):
    for call in ("POST /v1/completions", "POST /v1/cache/purge", "GET /page/api.js", "OPTIONS /"):
        answer = front.request(*call.split(), headers={"Origin": FOE})
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (403, None)
        assert f"--allowed-origins {FOE}." in answer.json["error"]["message"]
    with pytest.raises(InvalidStatus) as refusal, front.socket(origin=FOE):
        pass
    assert "--allowed-origins" in json.loads(refusal.value.response.body)["error"]["message"]
    assert front.log.count(f"--allowed-origins {FOE}") == 1


def test_a_rebound_name_is_refused_everywhere_with_the_flag_to_add(front):
    headers = {"Host": "rebound.example:8000", "Accept": "text/html"}
    handshake = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    answers = [front.get(path, headers) for path in ("/", "/docs", "/health", "/v1/models")]
    for answer in (*answers, front.get("/v1/ws/completions", headers | handshake)):
        assert answer.status == 403
        assert "--allowed-hosts rebound.example." in answer.json["error"]["message"]


def test_a_refusal_repeats_only_a_well_formed_name(front):
    for headers in ({"Origin": "https://<b>\x9b2J"}, {"Host": "<b>\x9b2J"}):
        answer = front.get("/health", headers)
        assert answer.status == 403
        assert "<b>" not in answer.text + front.log


def test_a_local_page_may_read_its_replies(front):
    answer = front.get("/v1/models", {"Origin": "http://localhost:3000"})
    assert (answer.status, answer.headers["Vary"]) == (200, "Origin")
    assert answer.headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


def test_the_flags_that_a_refusal_names_let_a_reverse_proxy_through(tiny):
    proxied = {"Host": "llm.example", "Origin": "https://llm.example"}
    flags = ["--allowed-hosts", "llm.example", "--allowed-origins", "https://llm.example"]
    message = tiny.post("/v1/completions", SHORT, proxied).json["error"]["message"]
    assert all(f"{flags[at]} {flags[at + 1]}" in message for at in (0, 2))
    # The engine has neither flag, so the router must keep both headers to itself.
    with route([tiny], *flags) as router:
        assert router.post("/v1/completions", SHORT, proxied).status == 200


@pytest.mark.parametrize("chunked", [False, True], ids=["sized", "chunked"])
@pytest.mark.parametrize("late", [False, True], ids=["one-packet", "body-later"])
def test_an_offer_of_http2_is_answered_over_http1(front, chunked, late):
    request = SHORT | {"temperature": 0, "max_tokens": 5}
    wanted = front.post("/v1/completions", request).json["choices"]
    body = json.dumps(request).encode()
    framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
    if chunked:
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    calls = [("/v1/completions", 200), ("/nowhere", 404), ("/v1/completions", 200)]
    with connect(front) as link:
        for path, status in calls:
            link.sendall(head(path, JAVA | framing) + (b"" if late else body))
            if late:
                front.get("/health")  # By now the server has read the headers.
                link.sendall(body)
            reply = read_reply(link)
            assert reply[0] == status
    assert json.loads(reply[1])["choices"] == wanted
    assert "upgrade" not in front.log


def test_work_stops_when_a_client_that_offered_http2_leaves(front, tiny):
    before = tiny.engine()["total_tokens_generated"]
    with closing(front.send("POST", "/v1/completions", ENDLESS, JAVA)):
        wait_for(lambda: tiny.engine()["running"])
    tiny.wait_until_idle()
    assert tiny.engine()["total_tokens_generated"] - before < 32 * ENDLESS["max_tokens"]


def test_a_malformed_request_is_a_400(front):
    for request in (b"GET / HTTP/1.1\r\n?", head("/tokenize", JAVA | {"Content-Length": "?"})):
        with connect(front) as link:
            link.sendall(request)
            assert read_reply(link)[0] == 400


def test_headers_are_bounded(front):
    assert front.get("/health", {"Cookie": "c" * 32_000}).status == 200
    assert "32 KiB" in front.get("/health", {"Cookie": "c" * 33_000}).json["error"]["message"]
    with connect(front) as link:
        link.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"c" * 33_000)
        assert read_reply(link)[0] == 431
        assert link.recv(1) == b""


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions/", "/v1/chat/completions. Write it in lower case, without a slash"),
        ("//models", "The route is /v1/models. Remove the slash"),
        ("/v1/v1/messages", "The route is /v1/messages. Remove /v1 from"),
        ("/v1/v1/messages/count_tokens", "/v1/messages/count_tokens. Remove /v1 from"),
        ("/v1/detokenize", "The route is /detokenize. Remove /v1 from"),
        ("/v1//responses", "The route is /v1/responses. Remove the slash"),
        ("//v1/messages", "The route is /v1/messages. Remove the slash"),
        ("/v1/chat/completions/", "without a slash at the end"),
        ("/v1/models/", "without a slash at the end"),
        ("/V1/completions", "in lower case"),
        ("/v1/chat/completions/chat/completions", "/v1/chat/completions. The base URL is"),
        ("/v1/chat/completions/models", "The route is /v1/models. The base URL is"),
        ("/v1/messages/v1/messages", "The route is /v1/messages. The base URL is"),
        ("/api/v1/chat/completions", "/v1/chat/completions. The base URL is"),
        ("/%3Cb%3E%0A/chat/completions", "/v1/chat/completions. The base URL is"),
        ("/v1/", "This is the base URL"),
        ("/api/tags", "Ollama's own API"),
        ("/v1/api/chat", "Ollama's own API"),
        ("/slots", "llama-server's own API"),
        ("/%3Cb%3E", "/openapi.json lists them"),
    ],
)
def test_a_path_that_is_nearly_right_is_told_what_to_change(front, path, advice):
    answer = front.post(path, SHORT)
    assert (answer.status, answer.json["error"]["code"]) == (404, "not_found")
    assert advice in answer.json["error"]["message"]
    assert "<b>" not in answer.text + front.log


def test_routes_answer_without_v1_as_they_do_with_it(front):
    client = openai.OpenAI(base_url=front.url, api_key="k")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    asked = {"model": "tiny", "max_tokens": 3, "temperature": 0}
    chat = asked | {"messages": [{"role": "user", "content": "d"}]}
    wanted = front.openai.chat.completions.create(**chat).choices
    assert client.chat.completions.create(**chat).choices == wanted
    raw = asked | {"prompt": "d"}
    wanted = front.post("/v1/completions", raw).json["choices"]
    assert front.post("/completions", raw).json["choices"] == wanted
    assert front.post("/completion", raw).json["content"] == wanted[0]["text"]
    assert front.post("/messages", {}).json["type"] == "error"
    assert "does not embed" in front.post("/embeddings", {"input": "d"}).text
    assert "does not rerank" in front.post("/v1/reranking", {}).text
    assert front.get("/v1/health").status == 200
    assert front.get("/metrics").text.startswith("# HELP")
    assert "POST /chat/completions" not in front.log


def test_the_sdks_show_what_to_change_and_so_does_the_log(front):
    chat = {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "d"}]}
    with pytest.raises(openai.NotFoundError, match="Remove /v1"):
        openai.OpenAI(base_url=f"{front.url}/v1/v1", api_key="k").chat.completions.create(**chat)
    with pytest.raises(anthropic.NotFoundError, match="Remove /v1"):
        anthropic.Anthropic(base_url=f"{front.url}/v1", api_key="k").messages.create(**chat)
    assert "The route is /v1/messages. Remove /v1" in front.log


def test_one_connection_carries_any_number_of_requests_in_turn(front):
    with connect(front) as link:
        for _ in range(2 * MAX_PIPELINED):
            link.sendall(head("/nowhere", JAVA))
            assert read_reply(link)[0] == 404
