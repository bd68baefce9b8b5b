"""Real engines and routers, and a stand-in for another make of server."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import TINY, launch, serve, wait_for

CHAT = "/v1/chat/completions"
ALIAS = "wagon"
EVENTS = ("--kv-events-config", '{"enable_kv_cache_events": true}')
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def engine(*flags, model=TINY, events=True):
    own = ["--served-model-name", ALIAS, "--threads", "1", *(EVENTS if events else ())]
    return serve(model, *own, *flags)


@contextmanager
def route(backends, *flags, tokenizer=TINY, env=None):
    """Yields once every back end has joined."""
    urls = ["--static-backends", ",".join(each.url for each in backends)] if backends else []
    own = ["--port", "0", "--engine-stats-interval", "0.2", *urls]
    own += ["--tokenizer", tokenizer] if tokenizer else []
    with launch("route", *own, *flags, env=OFFLINE | (env or {})) as router:
        wait_for(lambda: router.get("/health").json["healthy_backends"] >= len(backends))
        yield router


def statuses(router):
    return {each["url"]: each for each in router.get("/engines").json}


def wait_for_events(router):
    wait_for(lambda: all(each["index"] == "events" for each in statuses(router).values()))


def wait_for_index(router, *engines):
    """KV events travel apart from replies, so a reply can overtake the news of its own blocks."""
    for each in engines:
        held = each.get("/v1/cache/stats").json["prefix_cached_blocks"]
        wait_for(lambda url=each.url, held=held: statuses(router)[url]["indexed_blocks"] >= held)


def decision(answer):
    return dict(part.split("=", 1) for part in answer.headers["x-shunter-route"].split("; "))


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


def cached_tokens(answer):
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cut(Exception):
    """Raised by a stand-in's stream, to drop the connection as a dying server does."""


@contextmanager
def stand_in(routes=None, host="127.0.0.1", port=0):
    """`routes` maps paths to functions of the body, which return JSON, a status, or chunks."""
    routes = {"/health": lambda _: {}, "/v1/models": lambda _: {"data": [{"id": ALIAS}]}} | (
        routes or {}
    )

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            server.requests.append((self.path, self.headers, body))
            reply = server.routes.get(self.path.partition("?")[0], lambda _: 404)(body)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("connection", "close")
            if isinstance(reply, int | dict):
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())
                return
            self.send_header("content-type", "text/event-stream")
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            try:
                for chunk in reply:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            except Cut:
                return
            self.wfile.write(b"0\r\n\r\n")

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((host, port), Handler) as server:
        server.url = f"http://{host}:{server.server_port}"
        server.routes, server.requests = routes, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
