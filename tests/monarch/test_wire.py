"""What clients of MonarchSLM's own server rely on, over a real socket."""

import socket

import pytest

from tests.monarch.checkpoints import FOLDER, expected
from tests.openapi.document import Checked, examples
from tests.support.server import launch, serve

CHAT = "/v1/chat/completions"
ID = "monarchslm-philosophy"
WINDOW = 36
CASES = {case["name"]: case for case in expected("tiny-monarch")["cases"]}


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The catalogue's name and the original's variables, with the files in a folder.
    arguments = "serve", "monarchslm", "--checkpoint", FOLDER / "tiny-monarch"
    with launch(*arguments, env={"PORT": str(port)}) as running:
        assert running.port == port
        yield running


def chat(server, content="the nature of ", **fields):
    answer = server.post(CHAT, {"messages": [{"role": "user", "content": content}], **fields})
    assert answer.status == 200, answer.text
    return answer


def text(answer):
    return answer.json["choices"][0]["message"]["content"]


def test_the_home_page_and_the_list_describe_the_model(server):
    home = server.get("/").json
    assert (home["name"], home["version"]) == ("MonarchSLM", "1.0.0")
    assert home["model"] == {
        "arch": "monarch",
        "vocab_size": 300,
        "embed_dim": 40,
        "n_layers": 2,
        "n_monarch_heads": 4,
        "conv_kernel_size": 4,
        "context_length": WINDOW,
    }
    assert home["endpoints"] == ["/v1/models", CHAT]
    (model,) = server.get("/v1/models").json["data"]
    assert (model["id"], model["owned_by"]) == (ID, "monarchslm")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_greedy_replies_are_the_originals(server, case):
    reply = server.openai.chat.completions.create(
        model="anything",
        messages=[
            {"role": "system", "content": "discarded"},
            {"role": "user", "content": "so is this"},
            {"role": "user", "content": case["text"]},
            {"role": "assistant", "content": "and this"},
        ],
        temperature=0,
        max_tokens=WINDOW,
    )
    (choice,) = reply.choices
    assert choice.message.content and case["greedy_text"].startswith(choice.message.content)
    assert (reply.model, choice.finish_reason) == (ID, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(case["ids"]), WINDOW)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 1, "max_tokens": WINDOW, "n": 1}),
        ({"temperature": 50}, {"temperature": 2}),
        ({"temperature": -1}, {"top_k": 1}),
        ({"top_k": -5}, {"top_k": 0}),
        ({"top_k": 10**6}, {"top_k": 0}),
        ({"top_p": 7}, {"top_p": 1}),
        ({"top_p": -1}, {"top_k": 1}),
        ({"max_tokens": 0}, {"max_tokens": 1}),
        ({"max_tokens": 32_000}, {"max_tokens": WINDOW}),
        ({"max_tokens": 10.0, "stream": 0}, {"max_tokens": 10}),
        ({"n": 0}, {"n": 1}),
        ({"n": 9}, {"n": 4}),
        ({"max_tokens": "100", "n": "9"}, {"max_tokens": WINDOW, "n": 4}),
    ],
    ids=str,
)
def test_fields_are_defaulted_and_clamped_as_in_the_original(server, sent, meant):
    one, other = (chat(server, seed=1, **fields).json for fields in (sent, meant))
    assert (one["choices"], one["usage"]) == (other["choices"], other["usage"])


def test_choices_differ_and_the_prompt_counts_once(server):
    reply = chat(server, n=3, max_tokens=20, seed=0).json
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len({choice["message"]["content"] for choice in reply["choices"]}) == 3
    assert [reply["usage"][f"{k}_tokens"] for k in ("prompt", "completion", "total")] == [6, 60, 66]


def test_a_stream_has_one_choice_an_event_for_each_token_and_usage_at_its_end(server):
    first, *middle, last = chat(server, stream=1, n=3, max_tokens=9, seed=3).events
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    pieces = [choice["delta"]["content"] for event in middle for choice in event["choices"]]
    assert (len(pieces), "".join(pieces)) == (9, text(chat(server, max_tokens=9, seed=3)))
    assert (last["choices"][0]["delta"], last["choices"][0]["finish_reason"]) == ({}, "length")
    assert last["usage"]["completion_tokens"] == 9


def test_dropped_characters_are_counted(server):
    lossy, plain = (chat(server, each) for each in ("The Nature 42é", "he ature "))
    assert (lossy.json["dropped_characters"], plain.json["dropped_characters"]) == (5, 0)
    assert chat(server, "The", stream=True).events[0]["dropped_characters"] == 1


@pytest.mark.parametrize("path", ["chat/completions", "completions", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_dropped_characters_are_reported_in_every_dialect(server, path, stream):
    text = "The Nature 42é"
    asked = {"completions": {"prompt": text}, "responses": {"input": text}}
    body = asked.get(path, {"messages": [{"role": "user", "content": text}]})
    answer = server.post(f"/v1/{path}", body | {"max_tokens": 2, "stream": stream})
    assert '"dropped_characters":5' in answer.text
    assert answer.headers["x-shunter-shortened"] == "dropped_characters=5"


@pytest.mark.parametrize(
    "body", [{}, {"messages": []}, {"messages": [{"role": "user", "content": "ABC"}]}]
)
def test_a_prompt_of_no_tokens_is_answered(server, body):
    usage = server.post(CHAT, body | {"max_tokens": 5}).json["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (0, 5)


def test_errors_and_preflights_get_the_originals_statuses(server):
    for body in (b"", b"{"):
        answer = server.post(CHAT, body)
        assert (answer.status, answer.json["error"]["code"]) == (400, "invalid_json")
    page = {"Origin": "http://localhost:3000"}
    for answer in (server.get("/nowhere", page), server.get(CHAT, page)):
        assert (answer.status, answer.json["error"]["code"]) == (404, "not_found")
        assert answer.headers["access-control-allow-origin"] == page["Origin"]
    assert server.request("OPTIONS", "/anywhere").status == 204


def test_a_raw_completion_honours_stop_strings_and_logprobs(server):
    case = CASES["one_token"]
    reply = server.openai.completions.create(
        model=ID, prompt=case["text"], temperature=0, stop="...", logprobs=2
    )
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (case["greedy_text"].split("...")[0], "stop")
    assert len(choice.logprobs.top_logprobs[0]) == 2


def test_hf_repo_names_the_repository_and_split_characters_stay_valid(tmp_path):
    repository = tmp_path / "models--someone--fork"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "snapshots" / ("0" * 40)).symlink_to(FOLDER / "tiny-monarch-f16")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    env = {"HF_REPO": "someone/fork", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with serve("monarchslm", env=env) as server:
        for case in expected("tiny-monarch-f16")["cases"]:
            events = chat(server, case["text"], temperature=0, stream=True).events
            streamed = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
            assert streamed and case["greedy_text"].startswith(streamed.removesuffix("\ufffd"))


def test_responses_can_fill_the_cache_without_generating(server):
    body = {"input": "the sea", "prompt_cache_options": {"prewarm": True}}
    assert server.post("/v1/responses", body).json["usage"]["output_tokens"] == 0


def test_its_own_fields_are_in_the_openapi_document(server):
    client = Checked(server)
    assert client.call("/").json["name"] == "MonarchSLM"
    for path in "/v1/chat/completions", "/v1/responses", "/v1/messages":
        for body in examples(client.operation(path)[1])[:2]:
            assert "dropped_characters" in client.call(path, body).text
