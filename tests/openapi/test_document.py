"""`/openapi.json` says what real servers of every task take and give."""

import json
import shutil
from contextlib import ExitStack

import pytest
import schemathesis
from fastapi import APIRouter

from shunter.server.app import describe_all_tasks
from shunter.server.examples import GROUPS
from tests.adapters.support import CONVERTED
from tests.agents.formats import FORMATS, WEATHER
from tests.agents.scripted import FAULT, serve_scripted
from tests.decisions.vela import NAMES, PACKAGES, cases
from tests.openapi.document import JSON, Checked, example_url, examples, operations
from tests.router.support import route
from tests.support.coders import tiny_coder
from tests.support.encoders import tiny_encoder
from tests.support.server import TINY, launch, serve

KEY = "s3cret"
TASKS = "text", "decisions", "embeddings", "reranking"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
CARDS = [{"id": task, "capabilities": [task]} for task in TASKS]


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    shutil.copy(CONVERTED, folder / "my-adapter.gguf")
    model, template = tiny_coder(folder / "model", "llama-biased"), FORMATS["hermes"].template
    flags = "--api-key", KEY, "--threads", 1
    events = "--kv-events-config", '{"enable_kv_cache_events": true}'
    servers = {
        "text": serve_scripted(model, template, folder, "--lora-dir", folder, *flags),
        "decisions": serve(PACKAGES["decoder"], "--pins", "none", *flags),
        "embeddings": serve(tiny_encoder("bert"), "--embeddings", *flags),
        "reranking": serve(tiny_encoder("bert-reranker"), *flags),
        "experts": serve(TINY, "-c", 128, "--allowed-hosts", "localhost", *events, *flags),
    }
    with ExitStack() as stack:
        yield {task: Checked(stack.enter_context(each), KEY) for task, each in servers.items()}


@pytest.fixture(scope="module")
def describe():
    own = APIRouter()

    @own.get("/v1/models")
    async def list_models() -> list[int]: ...

    return describe_all_tasks([own], keyed=True)


def test_it_is_valid_openapi_and_no_reply_is_left_empty(describe):
    document = describe(CARDS)
    schemathesis.openapi.from_dict(document).validate()
    assert len({op["operationId"] for *_, op in operations(document)}) == len(document["paths"])
    for path, _, operation in operations(document):
        assert operation["description"] if path != "/v1/models" else True, path
        assert operation["tags"][0] in GROUPS, f"{path} needs an entry in server/examples.py"
        for response in operation["responses"].values():
            for content in response["content"].values():
                schema = json.dumps(content.get("schema") or content["x-event-data"])
                named = "$ref" in schema or '"type": "object"' not in schema
                assert named or path == "/openapi.json", path


def test_every_example_works_on_the_model_that_it_names(describe, clients):
    """As a server with several models would hand them on."""
    names = {
        client.server.get("/", client.headers).json["model"]: task
        for task, client in clients.items()
    }
    document = describe([{"id": name, "capabilities": [task]} for name, task in names.items()])
    for path, _, operation in operations(document):
        url = example_url(path, operation)
        query = {each["name"]: each.get("example") for each in operation.get("parameters", ())}
        for body in examples(operation):
            client = clients[names.get((body or query).get("model"), "text")]
            answer = client.call(path, body, url=url)
            assert answer.status == 200, (url, body, answer.text)


def test_a_get_names_its_model_unless_the_front_answers_it(describe):
    paths = describe(CARDS)["paths"]
    assert example_url("/v1/monitor", paths["/v1/monitor"]["get"]) == "/v1/monitor?model=text"
    listing = paths["/v1/models"]["get"]
    assert "parameters" not in listing
    assert listing["responses"]["200"]["content"][JSON]["schema"]["type"] == "array"


@pytest.mark.parametrize("task", [*TASKS, "experts"])
def test_every_route_answers_and_fails_as_described(clients, task):
    client = clients[task]
    for path, _, operation in operations(client.document):
        body = examples(operation)[0]
        assert client.call(path, body).status in (200, 400, 404), path
        refused = client.call(path, body, headers={"Authorization": "Bearer wrong"})
        assert (refused.status == 401) == ("security" in operation), path
        if body is not None:
            assert client.call(path, b"{").status == 400, path
            too_long = {"Content-Length": str(1 << 30)}
            assert client.call(path, headers=too_long).status == 413, path
        if task == "experts":
            assert client.call(path, body, headers={"Host": "elsewhere.test"}).status == 403


@pytest.mark.parametrize("task", TASKS)
def test_a_field_is_required_if_the_server_needs_it_and_only_then(clients, task):
    client = clients[task]
    for path, _, operation in operations(client.document):
        whole = examples(operation)[0]
        if whole is None or path.startswith("/v1/lora") or client.call(path, whole).status != 200:
            continue
        for name in whole.keys() - {"max_tokens", "max_output_tokens", "n_predict"}:
            body = {key: value for key, value in whole.items() if key != name}
            assert client.allows(path, body) == (client.call(path, body).status == 200), (
                path,
                name,
            )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["", FAULT], ids=["whole", "failed"])
def test_thoughts_calls_progress_and_failures_are_as_described(clients, stream, ending):
    calls = [("weather", {"city": "Oslo"}), ("note", {"input": "x"})]
    script = FORMATS["hermes"].reply("hm", "So.", calls) + ending
    tools = [
        {"type": "function", "function": WEATHER},
        {"type": "custom", "custom": {"name": "note"}},
    ]
    bodies = {
        CHAT: {"messages": HELLO, "tools": tools, "logprobs": True, "top_logprobs": 1},
        RESPONSES: {"input": HELLO, "tools": [{**t[t["type"]], "type": t["type"]} for t in tools]},
        MESSAGES: {"messages": HELLO, "tools": [{"name": "weather"}, {"name": "note"}]},
    }
    shared = {
        "stream": stream,
        "return_progress": stream,
        "chat_template_kwargs": {"script": script},
    }
    for path, body in bodies.items():
        answer = clients["text"].call(path, body | shared)
        assert answer.status == (500 if ending and not stream else 200), answer.text
        assert ("fail" in answer.text) if ending else ("Oslo" in answer.text or stream)


def test_the_other_spellings_that_a_server_takes_are_allowed(clients):
    call = {"id": "1", "type": "custom", "custom": {"name": "note", "input": "x"}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    short = {"max_tokens": 2}
    accepted = [
        ("text", CHAT, {"messages": history, "stop": "x", "logit_bias": [[5, False]]} | short),
        ("text", "/v1/completions", {"prompt": [[5], [6]], "echo": True, "logprobs": 1} | short),
        ("text", RESPONSES, {"input": [{"type": "configuration_update"}, *HELLO]} | short),
        ("text", RESPONSES, {"input": "Hi", "text": {"format": {"type": "text"}}} | short),
        ("text", "/completion", {"prompt": "Hi", "response_fields": ["timings/prompt_n"]} | short),
        ("text", "/tokenize", {"messages": HELLO, "return_token_strs": True}),
        ("experts", CHAT, {"messages": HELLO * 60} | short),
        ("embeddings", "/v1/embeddings", {"input": "sea", "encoding_format": "base64"}),
        (
            "embeddings",
            "/v1/embeddings",
            {"input": [5, 6], "truncate": "END", "add_special_tokens": True},
        ),
        ("reranking", "/v1/rerank", {"query": "sea", "documents": [{"text": "the sea"}]}),
    ]
    for task, path, body in accepted:
        answer = clients[task].call(path, body)
        assert answer.status == 200, (body, answer.text)


def test_a_router_describes_what_it_relays_and_what_it_answers(clients):
    engine = clients["experts"]
    with route([engine.server], "--backend-api-key", KEY, "--api-key", KEY) as router:
        client = Checked(router, KEY)
        assert not client.allows(CHAT, {})
        for path, method, _ in operations(client.document):
            if path in engine.document["paths"]:
                theirs = engine.operation(path)[1]
                client.call(path, examples(theirs)[0], url=example_url(path, theirs))
            elif method == "get":
                assert client.call(path).status == 200


def test_a_server_with_several_models_answers_its_examples_as_described():
    models = TINY, tiny_encoder("bert-reranker")
    with launch("serve", *models, "--port", 0, "--threads", 1) as server:
        client = Checked(server)
        assert client.call("/v1/monitor").status == 409
        paths = sorted(client.document["paths"], key=lambda path: path == "/models/unload")
        statuses = {p: client.call(p, examples(client.operation(p)[1])[0]).status for p in paths}
    unserved = {"/infill", "/v1/systemone", "/v1/embeddings", "/embedding"}
    failed = {path for path, status in statuses.items() if status != 200}
    assert failed == {*unserved, "/v1/lora/load", "/v1/lora/unload"}


def test_velas_reference_requests_and_refusals_are_as_described(clients):
    statuses = set()
    for name, case in cases("decoder").items():
        if not name.startswith("long"):
            statuses.add(clients["decisions"].call("/v1/systemone", case["request"]).status)
    long = {"state": "sea " * 50_000, "questions": {"q": {"type": "noul"}}}
    statuses.add(
        clients["decisions"].call("/v1/systemone", long | {"model": NAMES["decoder"]}).status
    )
    assert statuses == {200, 413, 422}
