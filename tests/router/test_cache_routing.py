"""Two real engines under an alias. What they report as cached is the judge of each prediction."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.support import (
    CHAT,
    cached_tokens,
    chat,
    decision,
    engine,
    metric,
    route,
    stand_in,
    statuses,
    wait_for_events,
    wait_for_index,
)
from tests.support.server import TINY, wait_for


@pytest.fixture(scope="module")
def by_text():
    with stand_in({CHAT: lambda _: {}}) as other, route([other], tokenizer=None) as running:
        yield running


def story(subject, sentences=8):
    return " ".join(f"{subject} goes to siding {number}." for number in range(sentences))


def ask(router, engines, body, headers=None):
    """Once the router has heard of all that the engines hold."""
    wait_for_index(router, *engines)
    return router.post(CHAT, body, headers)


def converse(router, engines, subject, turns=3, headers=None, **fields):
    messages, answers = [], []
    for turn in range(turns):
        messages.append({"role": "user", "content": story(f"{subject} {turn}", 4)})
        body = {"model": "wagon", "messages": messages, "max_tokens": 8, **fields}
        answers.append(ask(router, engines, body, headers))
        messages.append(answers[-1].json["choices"][0]["message"])
    return answers


def tokenize_calls(engines):
    return sum(each.log.count("POST /tokenize") for each in engines)


def test_later_turns_find_their_cache_without_asking_an_engine(router, engines):
    before = tokenize_calls(engines)
    chats = [converse(router, engines, subject) for subject in ("Coal", "Milk", "Post", "Sand")]
    assert 0 < before == tokenize_calls(engines)
    for first, *later in chats:
        assert decision(first)["reason"] == "miss"
        for answer in later:
            said = decision(answer)
            assert (said["reason"], said["prompt"], said["index"]) == (
                "cache",
                "tokenizer",
                "events",
            )
            assert said["backend"] == decision(first)["backend"]
            assert int(said["cached"]) == cached_tokens(answer) > 0
    assert len({decision(first)["backend"] for first, *_ in chats}) == 2
    assert metric(router, "shunter_router_actual_cached_tokens_total") > 0


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"user": "ann"}, {}),
        ({"cache_salt": "pepper"}, {}),
        ({}, {"X-Session-Id": "7"}),
        ({}, {"Authorization": "Bearer another"}),
    ],
)
def test_predictions_respect_the_cache_scope(router, engines, fields, headers):
    router.post(CHAT, chat(story("Scoped")))
    first, second = (
        ask(router, engines, chat(story("Scoped"), **fields), headers) for _ in range(2)
    )
    assert int(decision(first)["cached"]) == cached_tokens(first) == 0
    assert int(decision(second)["cached"]) == cached_tokens(second) > 0


def test_a_chat_that_the_rolling_context_shortens_is_predicted_as_shortened(router, engines):
    messages = [
        {"role": role, "content": story(f"Turn {turn}")}
        for turn in range(20)
        for role in ("user", "assistant")
    ]
    body = {"messages": messages[:-1], "max_tokens": 2}
    _, again = (ask(router, engines, body) for _ in range(2))
    assert again.json["context_metrics"]["compressed"]
    assert int(decision(again)["cached"]) == cached_tokens(again) > 0


def test_responses_and_messages_are_rendered_as_the_engine_renders_them(router, engines):
    messages = [{"role": "user", "content": story("Dialect")}]
    router.post(CHAT, {"messages": messages, "max_tokens": 2})
    wait_for_index(router, *engines)
    response = router.post("/v1/responses", {"input": messages, "max_output_tokens": 16})
    cached = response.json["usage"]["input_tokens_details"]["cached_tokens"]
    assert int(decision(response)["cached"]) == cached > 0
    wait_for_index(router, *engines)
    message = router.post("/v1/messages", {"messages": messages, "max_tokens": 2})
    assert int(decision(message)["cached"]) == message.json["usage"]["cache_read_input_tokens"] > 0


def test_a_purge_behind_the_routers_back_is_noticed(router, engines):
    holder = decision(router.post(CHAT, chat(story("Purged"))))["backend"]
    next(each for each in engines if each.url == holder).post("/v1/cache/purge")
    wait_for(lambda: statuses(router)[holder]["indexed_blocks"] == 0)
    assert decision(router.post(CHAT, chat(story("Purged"))))["reason"] == "miss"


def test_a_new_router_learns_what_was_cached_before_it_and_then_evicted():
    config = json.dumps({"enable_kv_cache_events": True, "buffer_steps": 2})
    with engine("--max-kv-blocks", "32", "--kv-events-config", config, events=False) as small:
        for subject in ("Old", "Older", "Newer", "Newest"):
            small.post(CHAT, chat(story(subject, 10)))
        with route([small]) as router:
            wait_for(lambda: statuses(router)[small.url]["indexed_blocks"])
            kept, evicted = (router.post(CHAT, chat(story(s, 10))) for s in ("Newest", "Old"))
            assert int(decision(kept)["cached"]) == cached_tokens(kept) > 0
            assert int(decision(evicted)["cached"]) == cached_tokens(evicted) == 0
            held = small.get("/v1/cache/stats").json["prefix_cached_blocks"]
            wait_for(lambda: statuses(router)[small.url]["indexed_blocks"] == held)


def test_a_popular_prefix_is_spread_over_the_engines(router):
    def ask_about(number):
        system = {"role": "system", "content": story("Popular", 60)}
        messages = [system, {"role": "user", "content": f"Wagon {number}?"}]
        return router.post(CHAT, {"messages": messages, "max_tokens": 32, "ignore_eos": True})

    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(ask_about, range(48)))
    backends = [decision(answer)["backend"] for answer in answers]
    assert min(backends.count(url) for url in statuses(router)) >= 12
    assert sum(cached_tokens(answer) > 500 for answer in answers) >= 44


def test_without_a_tokenizer_the_engine_is_asked_and_the_router_says_so(engines):
    with route(engines, tokenizer=None) as router:
        wait_for_events(router)
        *_, last = converse(router, engines, "Asked", user="bob")
        assert "No --tokenizer was given" in router.log
    assert decision(last)["prompt"] == "engine"
    assert int(decision(last)["cached"]) == cached_tokens(last) > 0


def test_a_chat_with_an_image_is_matched_by_text_and_never_sent_to_be_tokenised():
    def look(picture):
        image = {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + picture * 999},
        }
        return decision(router.post(CHAT, chat([image, {"type": "text", "text": story("Seen")}])))

    routes = {CHAT: lambda _: {}, "/tokenize": lambda _: {"tokens": [7] * 100}}
    with stand_in(routes) as other, route([other], tokenizer=None) as router:
        assert decision(router.post(CHAT, chat("No image")))["prompt"] == "engine"
        first, same, different = map(look, "AAB")
    assert {each["prompt"] for each in (first, same, different)} == {"text"}
    assert int(same["cached"]) > 4 * int(different["cached"])


@pytest.mark.parametrize(
    "named", [{"metadata": {"user_id": "a"}}, {"prompt_cache_key": "a"}, {"safety_identifier": "a"}]
)
def test_a_match_of_text_does_not_confirm_another_users_prompt(by_text, named):
    own = chat(story(f"Secret {named}"), **named)
    by_text.post(CHAT, own)
    assert decision(by_text.post(CHAT, chat(story(f"Secret {named}"))))["cached"] == "0"
    assert decision(by_text.post(CHAT, own))["cached"] != "0"


def test_the_served_name_is_tried_and_history_stands_in_for_events():
    with (
        engine("--served-model-name", TINY, events=False) as silent,
        route([silent], tokenizer=None) as router,
    ):
        _, again = (router.post(CHAT, chat(story("Unannounced"))) for _ in range(2))
        assert "publishes no KV events" in router.log
    assert (decision(again)["prompt"], decision(again)["index"]) == ("tokenizer", "history")
    assert int(decision(again)["cached"]) == cached_tokens(again) > 0


def test_a_wrong_tokenizer_is_reported_at_the_start(engines, tmp_path):
    shutil.copytree(
        TINY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][-20:]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    with route(engines, tokenizer=tmp_path) as router:
        assert router.log.count("ERROR Tokenizer mismatch") == 2
        health = router.get("/health").json
        assert (health["status"], health["tokenizer_mismatches"]) == ("degraded", 2)
        assert metric(router, "shunter_router_tokenizer_mismatch") == 2
        *_, last = converse(router, engines, "Mistaken")
    assert decision(last)["prompt"] == "engine"
    assert cached_tokens(last) > 0
