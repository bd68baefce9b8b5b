"""Long requests and long replies leave room for other requests."""

import asyncio
import json
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import Caller, ChatInput
from shunter.chat.markup.allowance import request_allowance
from shunter.errors import RequestError
from shunter.http.encoding import PIECE_BYTES, dump_gradually, pieces
from shunter.http.uploads import LARGE_BODY_BYTES
from shunter.protocols.anthropic import MessagesRequest
from shunter.protocols.dialect import Dialect
from shunter.protocols.openai.batch import read_batch
from shunter.protocols.openai.chat import ChatCompletionRequest
from shunter.protocols.openai.completions import CompletionRequest
from shunter.server.preprocess import preprocess
from shunter.tasks import ModelCard
from shunter.validation import validate
from tests.support.server import GREEDY, wait_for

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

documents = st.recursive(
    st.none() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
)


@given(documents, st.lists(documents, max_size=2), st.sampled_from([0, 1, 8, 9]))
def test_json_written_gradually_reads_back(document, items, repeats):
    text = asyncio.run(dump_gradually([document, {"long": iter(items * repeats)}]))
    assert json.loads(text) == [document, {"long": items * repeats}]


def test_the_event_loop_runs_while_a_long_list_is_spelt_out():
    spelt, seen = [], []

    async def watch():
        while True:
            seen.append(len(spelt))
            await asyncio.sleep(0)

    async def write():
        watcher = asyncio.create_task(watch())
        items = (spelt.append(index) or "x" * 100 for index in range(10_000))
        sizes = [len(piece) async for piece in pieces({"choices": [{"scores": items}]})]
        watcher.cancel()
        return sizes

    assert max(asyncio.run(write())) < 2 * PIECE_BYTES
    assert len(set(seen)) > 10


def test_long_logprobs_are_the_same_on_every_route(tiny):
    body = {"prompt": [*range(5, 405)], "echo": True, "logprobs": 20, "max_tokens": 0, **GREEDY}
    whole = tiny.post("/v1/completions", body)
    assert whole.headers["Transfer-Encoding"] == "chunked"
    scores = whole.json["choices"][0]["logprobs"]
    assert {len(column) for column in scores.values()} == {400}
    batched = tiny.post("/v1/batch", {"requests": [body]}).json["responses"][0]["result"]
    streamed = tiny.post("/v1/completions", body | {"stream": True}).events[0]
    with tiny.socket() as socket:
        socket.send(json.dumps(body))
        framed = json.loads(socket.recv())
    for reply in (batched, streamed, framed):
        assert reply["choices"][0]["logprobs"] == scores


@pytest.mark.parametrize("content", ['an image"', [IMAGE]], ids=["a word", "an image"])
def test_a_large_chat_takes_its_turn_and_only_its_images_do_not(content):
    threads = {}

    def noting(step, result):
        def run(*_):
            threads[step] = threading.current_thread().name.rpartition("_")[0]
            return result

        return run

    body = {"messages": [{"content": content}]}
    call = SimpleNamespace(
        body=json.dumps(body).encode() + b" " * LARGE_BODY_BYTES, caller=Caller()
    )
    prompter = SimpleNamespace(open_images=noting("open", []))
    read, work = noting("read", validate(ChatInput, body)), noting("work", "done")
    assert asyncio.run(preprocess(prompter, call, read, work)) == "done"
    assert threads.pop("open", None) == ("shunter-images" if content == [IMAGE] else None)
    assert threads == dict.fromkeys(("read", "work"), "shunter-large-requests")


def sender(read, **usual):
    def send(body, work):
        call = SimpleNamespace(body=json.dumps(usual | body).encode(), caller=Caller())
        return preprocess(None, call, read, work)

    return send


as_chat, as_message, as_raw = (
    sender(partial(validate, kind), messages=[{"role": "user", "content": "Hi"}], prompt="Hi")
    for kind in (ChatCompletionRequest, MessagesRequest, CompletionRequest)
)
as_batch = sender(partial(read_batch, Dialect(ModelCard())), requests=[{"prompt": "Hi"}])


@pytest.mark.parametrize(
    ("send", "slow"),
    [
        (as_chat, {"response_format": {"type": "json_object"}}),
        (as_chat, {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}),
        (as_message, {"tools": [{"name": "f"}], "tool_choice": {"type": "any"}}),
        (as_raw, {"json_schema": {}}),
        (as_batch, {"requests": [{"prompt": "a"}, {"prompt": "a", "guided_regex": "a"}]}),
    ],
)
@pytest.mark.parametrize("padding", [0, LARGE_BODY_BYTES], ids=["small", "large"])
def test_slow_grammars_hold_up_no_request_without_one(send, slow, padding):
    released, filler = threading.Event(), {"padding": " " * padding}
    plain = filler | {"grammar": "", "response_format": {"type": "text"}}

    async def run():
        stuck = [send(slow | filler, lambda *_: released.wait(60)) for _ in range(8)]
        waiting = asyncio.gather(*stuck)
        await asyncio.sleep(0)
        try:
            answer = await asyncio.wait_for(send(plain, lambda *_: "served"), 30)
        finally:
            released.set()
        return answer, await waiting

    assert asyncio.run(run()) == ("served", [True] * 8)


def test_work_on_a_grammar_is_abandoned_with_its_request():
    allowances = []

    def work(*_):
        allowances.append(request_allowance.get())
        wait_for(lambda: allowances[0].abandoned)

    async def leave():
        task = asyncio.create_task(as_raw({"guided_regex": "a"}, work))
        await asyncio.to_thread(wait_for, lambda: allowances)
        assert not allowances[0].abandoned
        task.cancel()

    asyncio.run(leave())
    with pytest.raises(RequestError, match="Nobody is waiting"):
        allowances[0].check()
