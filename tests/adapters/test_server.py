"""One real server with adapters, and a router in front of it."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.adapters.support import CONVERTED, everywhere, trained
from tests.models.reference import PROMPT, transformers_logits
from tests.router.support import ALIAS, cached_tokens, decision, engine, route
from tests.support.models import tiny_model
from tests.support.server import wait_for

LLAMA = "llama-biased"
MESSAGES = [{"role": "user", "content": "Which siding?"}]
BODIES = {
    "/v1/completions": {"prompt": "Which siding?", "max_tokens": 8},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 8},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 8},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    shutil.copytree(everywhere(1).folder, folder / "other")
    (folder / "link").symlink_to(everywhere(2).folder)
    (folder / "empty").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    modules = f"poet={everywhere().folder}", f"converted={CONVERTED}"
    flags = "--lora-modules", *modules, "--lora-dir", folder, "--dtype", "float32"
    with engine(*flags, model=tiny_model(LLAMA)) as running:
        yield running


def score(server, model):
    body = {"model": model, "prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
    return server.post("/v1/completions", body)


def assert_scored_by(answer, logits):
    theirs = torch.tensor(logits).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    ours = answer.json["choices"][0]["logprobs"]["token_logprobs"][1:]
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)


def text_of(reply):
    (part, *_) = reply.get("choices") or reply.get("content") or reply["output"][0]["content"]
    return part["message"]["content"] if "message" in part else part["text"]


def streamed_text(socket, body):
    socket.send(json.dumps(body))
    frames = [json.loads(socket.recv())]
    while not frames[-1].get("done"):
        assert "error" not in frames[-1]
        frames.append(json.loads(socket.recv()))
    return "".join(text_of(frame) for frame in frames if frame.get("choices"))


def test_adapters_are_listed_under_their_model(server):
    listed = [(each.id, getattr(each, "parent", None)) for each in server.openai.models.list()]
    assert listed == [(ALIAS, None), ("poet", ALIAS), ("converted", ALIAS)]
    assert server.openai.models.retrieve("poet").engine["lora"]
    assert server.get("/v1/monitor").json["lora"]["adapters"] == ["poet", "converted"]
    assert server.post("/tokenize", {"model": "poet", "prompt": "x"}).status == 200


def test_each_model_has_its_own_answer_and_fingerprint(server):
    base, poet = score(server, None), score(server, "poet")
    assert_scored_by(base, transformers_logits(tiny_model(LLAMA)))
    assert_scored_by(poet, everywhere().logits)
    assert base.json["system_fingerprint"] != poet.json["system_fingerprint"]
    for name in ALIAS, "default":
        assert score(server, name).json["choices"] == base.json["choices"]


@pytest.mark.parametrize("path", BODIES)
def test_every_dialect_chooses_by_model_and_refuses_a_misspelt_one(server, path):
    def ask(model):
        return server.post(path, BODIES[path] | {"model": model, "temperature": 0})

    base, poet, converted = (ask(name).json for name in (ALIAS, "poet", "converted"))
    assert (base["model"], poet["model"]) == (ALIAS, "poet")
    assert text_of(base) != text_of(poet) == text_of(converted)
    for wrong in "poett", ["poet"]:
        assert ask(wrong).status == 404
    assert "poet, converted" in ask("poett").json["error"]["message"]


def test_a_batch_and_a_socket_choose_for_each_request(server):
    body = BODIES["/v1/completions"] | {"temperature": 0}
    names = "poet", ALIAS
    texts = [text_of(server.post("/v1/completions", body | {"model": n}).json) for n in names]
    batch = server.post("/v1/batch", {"model": "poet", "requests": [body, body | {"model": ALIAS}]})
    results = [each["result"] for each in batch.json["responses"]]
    assert [(each["model"], text_of(each)) for each in results] == [*zip(names, texts, strict=True)]
    with server.socket() as socket:
        socket.send(json.dumps(body | {"model": "poett"}))
        assert json.loads(socket.recv())["error"]["code"] == "model_not_found"
        assert streamed_text(socket, body | {"model": "poet"}) == texts[0]


def test_an_adapter_is_loaded_replaced_and_unloaded_by_its_id(server, folder):
    loaded = server.post("/v1/lora/load", {"adapter_id": 7, "path": str(folder / "other")})
    assert loaded.json == {"status": "ok", "adapter_id": 7, "name": "adapter-7"}
    assert_scored_by(score(server, "adapter-7"), everywhere(1).logits)

    halved = {"adapter_id": 7, "path": "other", "name": "halved", "scaling": 0.5}
    assert server.post("/v1/lora/load", halved).status == 200
    modules = json.loads((folder / "other/adapter_config.json").read_text())["target_modules"]
    theirs = trained(tiny_model(LLAMA), seed=1, lora_alpha=4.5, target_modules=modules).logits
    assert_scored_by(score(server, "halved"), theirs)
    assert server.get("/v1/lora/list").json["adapters"][1:] == [
        {"id": 2, "name": "converted"},
        {"id": 7, "name": "halved"},
    ]

    unloaded = [server.post("/v1/lora/unload", {"adapter_id": 7}) for _ in range(2)]
    assert (unloaded[0].json, unloaded[1].status) == ({"status": "ok", "adapter_id": 7}, 404)
    assert score(server, "halved").status == score(server, "adapter-7").status == 404


def test_a_request_opens_no_path_outside_the_folder(server, folder):
    outside = everywhere(2).folder
    for path in outside, "link", f"../../{outside}", "../absent", "/absent", "other\0":
        answer = server.post("/v1/lora/load", {"adapter_id": 1, "path": str(path)})
        assert (answer.status, answer.json["error"]["code"]) == (400, "path_not_allowed")


@pytest.mark.parametrize(
    "fields",
    [
        *({"path": path} for path in ("empty", "owner/repository", "x" * 4000)),
        *({"name": name} for name in (ALIAS, "converted", "default", "", "line\nbreak")),
        {"scaling": "much"},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_a_load_that_fails_leaves_the_adapter_that_has_its_id(server, fields):
    assert server.post("/v1/lora/load", {"adapter_id": 1, "path": "other"} | fields).status == 400
    assert_scored_by(score(server, "poet"), everywhere().logits)


def test_a_router_that_has_only_an_adapter_never_answers_with_its_parent(server):
    body = BODIES["/v1/completions"] | {"temperature": 0}
    own = text_of(server.post("/v1/completions", body | {"model": "poet"}).json)
    assert own != text_of(server.post("/v1/completions", body).json)
    with route([server], "--static-models", "poet", tokenizer=None) as router:
        assert text_of(router.post("/v1/completions", body).json) == own
        with router.socket() as socket:
            assert streamed_text(socket, body) == own
            assert streamed_text(socket, body | {"model": "default"}) == own


def test_a_router_predicts_the_hits_of_each_model(server):
    models = "--static-models", f"{ALIAS},poet"
    with route([server, server], *models, tokenizer=tiny_model(LLAMA)) as router:
        wait_for(lambda: {each["index"] for each in router.get("/engines").json} == {"events"})
        fingerprints = {e["model"]: e["system_fingerprint"] for e in router.get("/engines").json}
        for model in "poet", ALIAS:
            body = {"model": model, "prompt": PROMPT[::-1], "max_tokens": 1}
            first = router.post("/v1/completions", body)
            assert (decision(first)["cached"], cached_tokens(first)) == ("0", 0)
            assert first.json["system_fingerprint"] == fingerprints[model]
            wait_for(lambda b=body: decision(router.post("/v1/completions", b))["cached"] == "64")
