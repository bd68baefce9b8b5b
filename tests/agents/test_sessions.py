"""Sessions of many turns through a real server: no token is computed twice without need."""

import json
import random
import re
from contextlib import closing
from itertools import pairwise

import pytest

from shunter.backends.limits import LEAST_SNAPSHOTS
from tests.agents.clients import DIALECTS, named_events
from tests.agents.formats import FORMATS, WEATHER
from tests.agents.scripted import saying, serve_scripted
from tests.support.models import CONFIGS, write_model
from tests.support.server import wait_for
from tests.support.text import prose

TEMPLATE = """
{%- set asked = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif %}
{{- '<s>' ~ m.role ~ '\\n' }}
{%- if m.role == 'assistant' and loop.index > asked.last %}
{{- '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls %}
{{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
{%- for key, value in call.function.arguments.items() %}
{{- '<parameter=' ~ key ~ '>\\n' ~ value ~ '\\n</parameter>\\n' }}
{%- endfor %}
{{- '</function>\\n</tool_call>' }}
{%- endfor %}
{{- '</s>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<s>assistant\\n<think>\\n' }}{% endif %}
"""
"""As Qwen3.5's: it opens a thought, drops those of earlier turns, and refuses late system text."""

SLACK = 64
CHUNK = 64
KINDS = {"dense": "llama", "windowed": "gemma3", "hybrid": "qwen3.5"}
LOGS_ALL_PROGRESS = "import shunter.engine.progress as p; p.LOG_SECONDS = 0"


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    """Its caches are small. The hybrid has as few snapshots as it would ever be given."""
    folder = tmp_path_factory.mktemp(request.param)
    config = CONFIGS[KINDS[request.param]] | {"max_position_embeddings": 8192}
    flags = ["--threads", 1, "--chunk-size", CHUNK, "--max-kv-blocks", 512]
    flags += ["--max-snapshots", LEAST_SNAPSHOTS] * (request.param == "hybrid")
    model = write_model(config, folder / "model")
    with serve_scripted(model, TEMPLATE, folder, *flags, prelude=LOGS_ALL_PROGRESS) as server:
        yield server


def counted(server):
    """The prompt tokens that the engine has been given so far, and those that it found cached."""
    page = server.get("/metrics").text
    pattern = r"^vllm:prefix_cache_{}_total\S* (\S+)"
    return [float(re.search(pattern.format(name), page, re.M)[1]) for name in ("queries", "hits")]


def thinking(thought, text):
    return saying(FORMATS["xml"].thought.format(thought) + text)


def chat(server, messages, **fields):
    answer = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields})
    assert answer.status == 200, answer.text
    return answer.json


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_request_of_a_session_computes_only_what_is_new_and_the_last_answer(server, dialect):
    """The template rewrites an answer, with all its rounds, once the user speaks again."""
    rng = random.Random(DIALECTS.index(dialect))
    history = [{"role": "system", "content": prose(rng, 60)}]
    totals, previous, asked_at = counted(server), 0, 0
    for rounds in (1, 0, 5, 2, 0, 1, 3, 0):  # Twenty requests.
        history.append({"role": "user", "content": prose(rng, rng.randint(2, 12))})
        for round_ in range(rounds + 1):
            history.append({"role": "system", "content": f"{len(history)} messages so far."})
            calls = [("weather", {"city": f"Town {len(history)}"})] * (round_ < rounds)
            reply = FORMATS["xml"].calls(calls) or "It is sunny."
            script = thinking("Hmm. " * rng.randint(1, 12) + "So.", reply)
            turn = dialect.ask(server, history, [WEATHER], stream=False, **script)
            assert turn.calls == calls and turn.reasoning
            history += turn.replay + (dialect.results(turn.ids, prose(rng, 8)) if calls else [])

            before, totals = totals, counted(server)
            length, hit = (now - then for now, then in zip(totals, before, strict=True))
            assert hit >= (previous if round_ else asked_at) - SLACK
            previous, asked_at = length, asked_at if round_ else length
    assert previous > 3000


def test_a_follow_up_resumes_at_any_length_of_prompt_with_the_same_bits(server):
    exact = {"temperature": 0, "max_tokens": 4, "logprobs": True}
    for length in range(100, 116):
        history = [{"role": "user", "content": f"{length} " + "#" * length}]
        first = chat(server, history)
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        warm, cold = (
            chat(server, history, **exact, **salt) for salt in ({}, {"user": str(length)})
        )
        assert cached(cold) == 0 and cached(warm) >= first["usage"]["prompt_tokens"] - 32
        assert warm["choices"] == cold["choices"]


def test_a_second_conversation_resumes_after_the_system_text(server):
    system = {"role": "system", "content": "%" * 400}
    replies = [chat(server, [system, {"role": "user", "content": c * 300}]) for c in "#&"]
    assert cached(replies[1]) >= 400


def test_a_reminder_that_is_taken_back_costs_only_what_followed_it(server):
    reminder = {"role": "system", "content": "&" * 200, "clear_at": "next_user_message"}
    history = [{"role": "user", "content": "@" * 400}, reminder]
    for later in [], [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "So?"}]:
        reply = server.post("/v1/messages", {"messages": history + later, "max_tokens": 1}).json
    assert reply["usage"]["cache_read_input_tokens"] >= 400 - 16


def test_a_client_that_gives_up_finds_its_work_kept(server):
    body = {"messages": [{"role": "user", "content": "$" * 8000}], "stream": True}

    def give_up_after(tokens):
        connection = server.send("POST", "/v1/chat/completions", body | {"return_progress": True})
        with closing(connection), closing(connection.getresponse()) as stream:
            events = (json.loads(line[6:]) for line in stream if b"prompt_progress" in line)
            report = next(p for e in events if (p := e["prompt_progress"])["processed"] > tokens)
        server.wait_until_idle()
        return report

    read = give_up_after(200)["processed"]
    assert give_up_after(0)["cache"] >= read // 16 * 16


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/completions", "prompt"),
        ("/v1/chat/completions", "messages"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
    ],
)
def test_a_stream_can_ask_for_progress(server, path, field):
    def events(text, **fields):
        content = text if field == "prompt" else [{"role": "user", "content": text}]
        body = {field: content, "max_tokens": 3, "temperature": 0, "user": path, **fields}
        answer = server.post(path, body | {"stream": True})
        assert server.post(path, body).status == (400 if fields else 200)
        return answer.events if "completions" in path else named_events(answer)

    assert not any("prompt_progress" in event for event in events("!" * 400))
    streamed = events("!" * 400 + "?" * 300, return_progress=True)
    reports = [event["prompt_progress"] for event in streamed if "prompt_progress" in event]
    ((total, hit),) = {(report["total"], report["cache"]) for report in reports}
    assert 384 <= hit <= reports[0]["processed"] and reports[-1]["processed"] == total >= 700
    for before, after in pairwise(reports):
        assert before["processed"] < after["processed"] and before["time_ms"] <= after["time_ms"]
    assert "prompt_progress" not in streamed[-1]
    line = rf"Reading a prompt: \d+ of {total} tokens \({hit} cached\)"
    wait_for(lambda: re.search(line, server.log))


def test_a_websocket_can_ask_for_progress(server):
    with server.socket() as socket:
        socket.send(json.dumps({"prompt": "+" * 99, "max_tokens": 1, "return_progress": True}))
        frames = [json.loads(socket.recv())]
        while not frames[-1].get("done"):
            frames.append(json.loads(socket.recv()))
    *_, last = (frame["prompt_progress"] for frame in frames if "prompt_progress" in frame)
    assert last["processed"] == last["total"] == frames[-1]["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("window", "question", "answer"), [(1024, 15, 35), (2048, 50, 100)])
def test_a_chat_of_five_windows_keeps_most_of_its_window_and_of_its_cache(
    tmp_path, window, question, answer
):
    """Messages have up to so many characters. docs/turns.md has the bound on a turn's length."""
    rng, history, shortened = random.Random(0), [{"role": "system", "content": "Be kind."}], []

    def text(most):
        return prose(rng, 30)[: rng.randint(most // 5, most)]

    model = write_model(CONFIGS["qwen3.5"] | {"max_position_embeddings": 2048}, tmp_path / "m")
    with serve_scripted(model, TEMPLATE, tmp_path, "-t", 1, "-c", window) as server:
        while not shortened or shortened[-1]["context_metrics"]["original_tokens"] < 5 * window:
            history.append({"role": "user", "content": text(question)})
            script = thinking("Well.", text(answer))["extra_body"]
            reply = chat(server, history, max_tokens=None, **script)
            history.append(reply["choices"][0]["message"])
            shortened += [reply] * reply["context_metrics"]["compressed"]
    tokens = sum(reply["usage"]["prompt_tokens"] for reply in shortened)
    assert tokens / len(shortened) > 0.6 * window
    assert sum(map(cached, shortened)) > 0.75 * tokens
