"""One server with a key and room for all of its models, over real sockets."""

import json
import shutil
import signal
from contextlib import closing

import pytest
import typesafe_sdk
from prometheus_client.parser import text_string_to_metric_families

from tests.decisions.vela import NAMES, PACKAGES, cases
from tests.openapi.document import Checked
from tests.supervisor.support import several, signal_model, state, statuses, wait_until
from tests.support.models import tiny_gguf
from tests.support.server import ENDLESS, GREEDY, TINY, serve, wait_for

KEY = "s3cret-kéy"
KEYED = {"Authorization": f"Bearer {KEY}".encode()}
ADAPTER = tiny_gguf("llama-biased-lora")
VELA = next(iter(PACKAGES))
SCORED = {"prompt": [5, 9, 14, 3], "echo": True, "logprobs": 0, "max_tokens": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("several")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "adapters").mkdir()
    shutil.copy(ADAPTER, folder / "adapters/late.gguf")
    models = {
        "chat": {"model": TINY, "alias": "gpt-4", "seed": 7},
        "llama": {
            "model": tiny_gguf("llama-biased"),
            "lora-modules": {"poet": ADAPTER},
            "lora-dir": "adapters",
        },
        "embed": {"model": tiny_gguf("bert"), "idle-seconds": 0.2},
        "broken": "./later.gguf",
        "decide": {"model": PACKAGES[VELA], "pins": "none", "alias": NAMES[VELA]},
    }
    with several(folder, {"ctx-size": 2048, "models": models}, "--api-key", KEY) as running:
        yield running


def post(server, path, /, **body):
    return server.post(path, body, KEYED)


def scores(server, model):
    answer = post(server, "/v1/completions", model=model, **SCORED)
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["logprobs"]["token_logprobs"]


def test_models_are_listed_with_their_tasks_before_any_is_loaded(server):
    cards = {card["id"]: card for card in server.get("/v1/models", KEYED).json["data"]}
    assert list(cards) == ["chat", "llama", "poet", "embed", "broken", "decide"]
    assert cards["embed"]["capabilities"] == ["embeddings"]
    assert (cards["poet"]["parent"], cards["chat"]["aliases"]) == ("llama", ["gpt-4"])
    assert cards["chat"]["status"] == {"value": "unloaded"}
    assert cards["broken"]["status"]["error"].endswith("later.gguf does not exist")


def test_watching_a_model_or_asking_it_for_another_task_does_not_load_it(server):
    watched = server.get("/v1/monitor?model=chat", KEYED)
    assert (watched.status, watched.json["error"]["code"]) == (409, "model_not_loaded")
    refused = post(server, "/v1/embeddings", model="chat", input="sea")
    assert refused.status == 400
    assert refused.json["error"]["message"].endswith("The choice is embed.")
    assert state(server, "chat", KEYED) == "unloaded"


def test_only_the_page_and_the_health_routes_need_no_key(server):
    assert server.post("/v1/completions", {"model": "chat", "prompt": "sea"}).status == 401
    assert {server.get(path).status for path in ("/v1/models", "/metrics", "/v1/monitor")} == {401}
    assert server.post("/models/load", {"model": "chat"}).status == 401
    assert "<title>" in server.get("/", {"Accept": "text/html"}).text
    health = server.get("/health")
    assert (health.status, health.json["status"]) == (200, "degraded")
    assert "broken" not in health.text


def test_a_model_answers_as_it_does_alone_with_its_own_flags(server):
    body = {"model": "gpt-4", "messages": [{"role": "user", "content": "sea"}], "max_tokens": 12}

    def answers(server):
        whole = post(server, "/v1/chat/completions", **body, logprobs=True).json
        events = post(server, "/v1/chat/completions", **body, stream=True).events
        return whole["choices"], whole["system_fingerprint"], [e["choices"] for e in events]

    with serve(TINY, "--seed", 7, "-c", 2048) as alone:
        expected = answers(alone)
    (choices, fingerprint, deltas), (*whole, theirs) = answers(server), expected
    assert [choices, fingerprint] == whole
    text = [
        "".join(c[0]["delta"].get("content") or "" for c in each if c) for each in (deltas, theirs)
    ]
    assert text == [choices[0]["message"]["content"]] * 2


@pytest.mark.parametrize(
    ("model", "status", "code"),
    [
        ("gpt-5", 404, "model_not_found"),
        ([1], 404, "model_not_found"),
        (None, 400, "model_required"),
    ],
)
def test_a_request_is_never_given_to_a_model_that_it_did_not_name(server, model, status, code):
    answer = post(server, "/v1/completions", model=model, prompt="sea")
    assert (answer.status, answer.json["error"]["code"]) == (status, code)
    assert answer.json["error"]["message"].endswith("The choice is chat, llama, poet.")


def test_a_batch_cannot_mix_models(server):
    def batch(*models):
        requests = [{"model": model, "prompt": "sea", "max_tokens": 1} for model in models]
        return post(server, "/v1/batch", requests=requests)

    results = batch("poet", "llama").json["responses"]
    assert [each["result"]["model"] for each in results] == ["poet", "llama"]
    assert batch("llama", "chat").json["error"]["message"].startswith("Request 1: a batch is for")


def test_the_only_model_of_a_task_needs_no_name_and_is_unloaded_when_idle(server):
    first = post(server, "/v1/embeddings", input="sea").json
    assert first["model"] == "embed"
    wait_until(server, "embed", "unloaded", KEYED)
    assert state(server, "chat", KEYED) == "loaded"
    assert post(server, "/v1/embeddings", input="sea").json["data"] == first["data"]


def test_each_message_of_a_websocket_chooses_its_model(server):
    with server.socket(
        additional_headers={"Authorization": f"Bearer {KEY}".encode().decode("latin-1")}
    ) as socket:
        for model in ("chat", "poet"):
            body = {"model": model, "prompt": "sea", "max_tokens": 4, **GREEDY}
            socket.send(json.dumps(body))
            frames = iter(lambda: json.loads(socket.recv()), None)
            text = ""
            while not (frame := next(frames)).get("done"):
                text += frame["choices"][0]["text"]
            text += frame["choices"][0]["text"]
            assert text == post(server, "/v1/completions", **body).json["choices"][0]["text"]
        socket.send(json.dumps({"model": "gpt-5", "prompt": "sea"}))
        assert json.loads(socket.recv())["error"]["code"] == "model_not_found"


def test_changes_to_adapters_outlast_an_unloading(server):
    tuned, plain = scores(server, "poet"), scores(server, "llama")
    assert tuned != plain
    load = {"model": "llama", "adapter_id": 5, "path": "late.gguf"}
    assert post(server, "/v1/lora/load", **load, name="chat").status == 400
    assert post(server, "/v1/lora/load", **load, name="late").status == 200
    assert post(server, "/v1/lora/unload", model="llama", adapter_id=1).status == 200
    assert post(server, "/models/unload", model="llama").json == {"success": True}
    assert state(server, "late", KEYED) == "unloaded"
    assert scores(server, "late") == tuned
    assert post(server, "/v1/completions", model="poet", **SCORED).status == 404


def test_an_adapter_cannot_take_the_default_name_that_another_models_has(server):
    load = {"adapter_id": 6, "path": "late.gguf"}
    assert post(server, "/v1/lora/load", model="llama", **load).json["name"] == "adapter-6"
    refusal = post(server, "/v1/lora/load", model="chat", **load).json["error"]
    assert refusal["message"] == "Another model, or an adapter of one, has that name."


def test_a_decision_models_clients_can_list_it_use_its_alias_and_read_its_refusals(server):
    request, headers = cases(VELA)["noul-default"]["request"], {"Content-Type": "application/json"}
    assert server.post("/v1/systemone", request, KEYED | headers).json["model"] == NAMES[VELA]
    listed = typesafe_sdk.ListModelsResponse.model_validate_json(
        server.get("/v1/models", KEYED).text
    )
    assert [each.name for each in listed.models] == ["decide"]
    other = server.post("/v1/systemone", request | {"model": "another"}, KEYED | headers)
    assert (other.status, other.json["detail"][0]["type"]) == (422, "value_error.model")
    faulty = server.post("/v1/systemone", b'{"a": NaN}', KEYED | headers)
    assert faulty.json == {"detail": "non-finite JSON number NaN is not supported"}


def test_unloading_waits_for_the_requests_in_hand_and_a_cancel_finds_them(server):
    with closing(
        server.send("POST", "/v1/completions", ENDLESS | {"model": "chat", "stream": True}, KEYED)
    ) as link:
        reply = link.getresponse()
        id_ = json.loads(reply.readline().removeprefix(b"data: "))["id"]
        with closing(server.send("POST", "/models/unload", {"model": "chat"}, KEYED)) as unloading:
            assert server.get("/v1/monitor?model=chat", KEYED).json["active_requests"]
            assert server.post(f"/v1/cancel/{id_}", headers=KEYED).status == 200
            assert reply.read().endswith(b"data: [DONE]\n\n")
            assert unloading.getresponse().status == 200
    assert state(server, "chat", KEYED) == "unloaded"


def test_a_model_that_dies_harms_no_other_and_comes_back(server):
    before, pid = scores(server, "chat"), statuses(server, KEYED)["llama"]["pid"]
    with closing(
        server.send("POST", "/v1/completions", ENDLESS | {"model": "chat", "stream": True}, KEYED)
    ) as link:
        reply = link.getresponse()
        signal_model(server, "chat", signal.SIGKILL, KEYED)
        assert b'"code":"backend_lost"' in reply.read()
    wait_until(server, "chat", "failed", KEYED)
    assert "memory runs out" in statuses(server, KEYED)["chat"]["error"]
    assert scores(server, "chat") == before
    assert statuses(server, KEYED)["llama"]["pid"] == pid


def test_a_model_that_failed_says_why_and_loads_once_its_file_is_there(server, folder):
    ask = {"model": "broken", "input": "sea"}
    error = post(server, "/v1/embeddings", **ask).json["error"]
    assert (error["code"], error["message"][:24]) == ("model_failed", "broken cannot be loaded:")
    shutil.copy(tiny_gguf("bert"), folder / "later.gguf")
    wait_for(lambda: post(server, "/v1/embeddings", **ask).status == 200)
    assert server.get("/health").json["status"] == "ok"


def test_one_page_has_the_metrics_of_all_loaded_models(server):
    page = server.get("/metrics", KEYED).text
    families = list(text_string_to_metric_families(page))
    values = {f.name: {s.labels.get("model_name"): s.value for s in f.samples} for f in families}
    assert len(values) == len(families)
    assert values["vllm:prompt_tokens"].keys() >= {"chat", "llama"}
    assert values["shunter:model_loads"]["chat"] == 3


def test_a_request_has_one_line_in_the_log_with_its_model_and_no_key(server):
    server.post("/v1/completions", SCORED | {"model": "gpt-4"}, KEYED | {"x-request-id": "r-17"})
    (line,) = wait_for(lambda: [line for line in server.log.splitlines() if "r-17" in line])
    assert "model=chat" in line
    assert "prompt_tokens=4" in line
    assert KEY not in server.log


def test_its_own_replies_are_as_its_openapi_document_says(server):
    checked = Checked(server, KEY.encode().decode("latin-1"))
    for path in ("/", "/v1/models", "/health", "/ready"):
        checked.call(path)
    checked.call("/models/load", {"model": "chat"})
