"""llama-server's routes and fields, against replies that it really gave, and its default flags."""

import json
from pathlib import Path

import pytest

from tests.cli.support import idle_flags
from tests.router.support import route
from tests.support.server import TINY, serve

RECORDED = json.loads((Path(__file__).parents[1] / "data/llama-server-replies.json").read_text())
CHAT = "/v1/chat/completions"
MESSAGES = {"messages": [{"role": "user", "content": "sea"}]}
DIALECTS = {
    CHAT: (MESSAGES, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/completions": ({"prompt": "sea"}, lambda reply: reply["choices"][0]["text"]),
    "/completion": ({"prompt": "sea"}, lambda reply: reply["content"]),
    "/v1/responses": ({"input": "sea"}, lambda reply: reply["output"][0]["content"][0]["text"]),
    "/v1/messages": (MESSAGES | {"max_tokens": 24}, lambda reply: reply["content"][0]["text"]),
}
DEFAULTS = {
    "temperature": 1.5,
    "top_k": 30,
    "top_p": 0.97,
    "min_p": 0.001,
    "typical_p": 0.99,
    "repeat_penalty": 1.3,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.1,
    "seed": 7,
    "n_predict": 24,
}


@pytest.fixture(scope="module")
def tuned():
    flags = [f"--{name}={value}" for name, value in DEFAULTS.items()]
    idle = "--reasoning-budget", 5, "--chat-template-kwargs", '{"tone": 1}'
    others = "--dtype", "float32", "-a", "first, second", "-np", 3, "-c", 0, "--api-key", "key"
    with serve(TINY, *flags, *idle, *others) as server:
        yield server


def keyed(server, path, body=None):
    return server.request("POST" if body else "GET", path, body, {"Authorization": "Bearer key"})


def counts(timings):
    return timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]


@pytest.mark.parametrize("call", RECORDED["calls"], ids=lambda call: call["path"])
def test_the_tokenizer_and_the_template_answer_as_llama_server_does(smol, call):
    assert call["reply"].items() <= smol.post(call["path"], call["body"]).json.items()


def test_props_have_llama_servers_names_types_and_facts(smol):
    def check(ours, theirs):
        for name, value in ours.items():
            if name != "reasoning_budget_tokens":
                assert type(value) is type(theirs[name]), name
                if isinstance(value, dict):
                    check(value, theirs[name])

    ours, theirs = smol.get("/props").json, RECORDED["props"]
    check(ours, theirs)
    for name in "chat_template", "bos_token", "eos_token", "modalities":
        assert ours[name] == theirs[name]


def test_a_completion_is_llama_servers(smol):
    ours = smol.post("/completion", RECORDED["completion"]["body"]).json
    theirs = RECORDED["completion"]["reply"]
    assert theirs.keys() - ours.keys() == {"id_slot", "prompt", "tokens"}
    for name in (ours.keys() & theirs.keys()) - {"model", "timings", "generation_settings"}:
        assert ours[name] == theirs[name], name


def test_timings_are_where_llama_server_puts_them_and_add_up_as_its_do(smol):
    body, theirs = RECORDED["chat"]["body"], RECORDED["chat"]["timings"]
    found = [smol.post(CHAT, body).json["timings"]]
    for options in ({}, {"include_usage": True}):
        *earlier, last = smol.post(CHAT, body | {"stream": True, "stream_options": options}).events
        assert not any("timings" in event for event in earlier)
        found.append(last["timings"])
    for timings in (theirs, *found):
        assert (list(timings), counts(timings)) == (list(theirs), counts(theirs))
        rates = timings["prompt_n"] / timings["prompt_ms"], 2 / timings["predicted_ms"]
        assert timings["prompt_per_second"] == pytest.approx(rates[0] * 1000)
        assert timings["predicted_per_second"] == pytest.approx(rates[1] * 1000)


def test_timings_count_each_prompt_once_and_can_come_with_every_token(tiny):
    body = {"prompt": ["sea", "the sea"], "n": 2, "max_tokens": 3, "ignore_eos": True}
    reply = tiny.post("/v1/completions", body).json
    assert counts(reply["timings"]) == (reply["usage"]["prompt_tokens"], 12)
    events = tiny.post("/v1/completions", body | {"stream": True, "timings_per_token": True}).events
    assert all("timings" in event for event in events)


def test_a_native_completion_has_no_limit_by_default(smol):
    reply = smol.post("/completion", {"prompt": "1 2 3", "temperature": 0, "stop": " "}).json
    window = reply["generation_settings"]["n_ctx"]
    assert reply["generation_settings"]["n_predict"] == window - reply["tokens_evaluated"]


def test_a_native_completion_of_no_tokens_reads_its_prompt_into_the_cache(smol):
    body = {"prompt": "Only to be read. " * 10, "n_predict": 0}
    first, second = (smol.post("/completion", body).json for _ in range(2))
    assert (first["content"], first["tokens_predicted"], first["timings"]["cache_n"]) == ("", 0, 0)
    assert second["timings"]["cache_n"] >= 32
    assert smol.post("/v1/completions", body).status == 400


@pytest.mark.parametrize("path", DIALECTS)
def test_default_flags_are_fields_that_a_request_leaves_out(tuned, tiny, path):
    body, text = DIALECTS[path]
    assert text(keyed(tuned, path, body).json) == text(tiny.post(path, DEFAULTS | body).json)
    own = {"seed": 8, "top_k": 5, "repetition_penalty": 1}
    wanted = text(tiny.post(path, DEFAULTS | body | own).json)
    assert text(keyed(tuned, path, body | own).json) == wanted
    assert wanted != text(keyed(tuned, path, body).json)


def test_a_request_can_still_ask_for_a_random_seed(tuned):
    body = {"prompt": "sea", "seed": -1, "ignore_eos": True}
    assert len({keyed(tuned, "/completion", body).json["content"] for _ in range(3)}) > 1


def test_a_router_leaves_a_stream_its_engines_seed(tuned):
    body = {"prompt": "sea", "stream": True}
    with route([tuned], "--backend-api-key", "key") as router:
        events = router.post("/completions", body).events
    wanted = keyed(tuned, "/completion", {"prompt": "sea"}).json["content"]
    assert "".join(event["choices"][0]["text"] for event in events) == wanted


def test_props_show_the_flags_and_no_path(tuned):
    answer = keyed(tuned, "/props")
    assert DEFAULTS.items() <= answer.json["default_generation_settings"]["params"].items()
    assert (answer.json["total_slots"], answer.json["model_alias"]) == (3, "first")
    assert TINY.name not in answer.text
    assert idle_flags(tuned.log) == {"--reasoning-budget", "--chat-template-kwargs"}


def test_every_alias_names_the_model(tuned):
    (card,) = keyed(tuned, "/models").json["data"]
    assert (card["id"], card["aliases"]) == ("first", ["second"])
    assert keyed(tuned, "/tokenize", {"model": "second", "content": "sea"}).status == 200
    assert keyed(tuned, "/tokenize", {"model": "third", "content": "sea"}).status == 404


def test_other_spellings_of_a_route_need_the_key(tuned):
    for path in "/chat/completions", "/completion", "/cache/purge", "/cancel/x", "/apply-template":
        assert tuned.post(path, {}).status == 401
    assert {tuned.get(path).status for path in ("/models", "/models/first", "/props")} == {401}


@pytest.mark.parametrize("path", DIALECTS)
def test_samplers_are_letters_or_names_and_those_left_out_are_off(tiny, path):
    body, text = DIALECTS[path]

    def answer(**fields):
        return text(tiny.post(path, DEFAULTS | body | fields).json)

    assert answer(samplers="edkypmxt") == answer(samplers="edskypmxt") == answer()
    wanted = answer(top_k=0, typical_p=1, min_p=0, repeat_last_n=0)
    assert answer(samplers="pt") == answer(samplers=["Nucleus", "temp"]) == wanted != answer()
    assert answer(samplers="top-p;temperature") == wanted
    for bad in ("tk", 5, "k" * 100):
        assert tiny.post(path, body | {"samplers": bad}).status == 400
