"""Images over HTTP, with real clients."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.router.support import engine, route
from tests.support.server import serve, wait_for
from tests.vision import reference
from tests.vision.drawings import data_url, noise, part, user
from tests.vision.hosts import FILE, image_host
from tests.vision.tiny import converted, tiny_vision_model

CHAT = [
    user(noise(200, 120), "and", noise(40, 90, 1)),
    {"role": "assistant", "content": "blotches"},
    user("what of", noise(70, 70, 2)),
]


@pytest.fixture(scope="module")
def server():
    model, projector = converted("minicpm")
    flags = "--mmproj", projector, "--allowed-media-domains", "127.0.0.1", "--dtype", "float32"
    with engine(*flags, model=model) as started:
        yield started


def ask(server, messages, **fields):
    create = server.openai.chat.completions.create
    return create(model="wagon", messages=messages, temperature=0, max_tokens=8, **fields)


def text(server, messages):
    return ask(server, messages).choices[0].message.content


def test_several_images_across_turns_get_transformers_answer_streamed_or_not(server):
    folder = tiny_vision_model("minicpm")
    prompt, tokens = reference.greedy(folder, CHAT, 8)
    expected = reference.processor(folder).tokenizer.decode(tokens, skip_special_tokens=True)

    reply = ask(server, CHAT)
    assert reply.choices[0].message.content == expected
    assert reply.usage.prompt_tokens == len(prompt)
    chunks = ask(server, CHAT, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert server.post("/tokenize", {"messages": CHAT}).json["tokens"] == prompt


def test_each_conversation_of_a_batch_sees_its_own_images(server):
    conversations = [CHAT, [user("no image")], [user(noise(40, 40, 3))]]
    body = {"conversations": conversations, "temperature": 0, "max_tokens": 8}
    results = server.post("/v1/batch", body).json["results"]
    answers = [result["choices"][0]["message"]["content"] for result in results]
    assert answers == [text(server, each) for each in conversations]

    conversations.append([user(part("data:image/png;base64,AAAA"))])
    assert server.post("/v1/batch", body).json["error"]["message"].startswith("Request 3: Image 1")


def test_responses_and_messages_see_the_same_image(server):
    url, shared = data_url(FILE), {"model": "wagon", "temperature": 0}
    expected = ask(server, [user(part(url))])

    content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    response = server.openai.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=8, **shared
    )
    assert response.output_text == expected.choices[0].message.content
    assert response.usage.input_tokens == expected.usage.prompt_tokens

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    reply = server.post("/v1/messages", {"messages": messages, "max_tokens": 8, **shared}).json
    assert reply["content"][0]["text"] == expected.choices[0].message.content


def test_a_damaged_image_is_a_400_before_any_stream_begins(server):
    with pytest.raises(openai.BadRequestError, match="damaged") as refusal:
        ask(server, [user(part(FILE[:-60]))], stream=True)
    assert refusal.value.code == "invalid_image"


def test_a_damaged_image_in_the_history_leaves_a_note_and_the_others_are_seen(server):
    body = {"messages": [user(part(FILE[:-60])), *CHAT[1:]], "max_tokens": 1}
    assert server.post("/v1/chat/completions", body).headers["x-shunter-shortened"] == (
        "omitted_attachments=1"
    )
    noted = body | {"messages": [user("[image omitted: it cannot be read here]"), *CHAT[1:]]}
    damaged, expected = (server.post("/v1/chat/completions/render", b).json for b in (body, noted))
    assert damaged == expected


def test_slow_hosts_keep_no_text_request_waiting(server):
    with ThreadPoolExecutor(4) as clients, image_host() as host:
        messages = [user(part(f"{host.url}/held"))]
        waiting = [clients.submit(text, server, messages) for _ in range(4)]
        wait_for(lambda: len(host.requests) == 4)
        assert ask(server, [user("hello")]).usage.completion_tokens
        assert not any(each.done() for each in waiting)
        host.released.set()
        assert {each.result() for each in waiting} == {text(server, [user(part(FILE))])}


def test_a_text_model_says_that_it_reads_no_images():
    with (
        serve(converted("minicpm")[0]) as without_projector,
        pytest.raises(openai.BadRequestError, match="reads only text, not images"),
    ):
        ask(without_projector, CHAT)


def test_the_router_passes_images_on_and_fetches_none(server):
    with route([server], tokenizer=converted("minicpm")[0]) as router, image_host() as host:
        assert text(router, CHAT) == text(server, CHAT)
        assert text(router, [user(part(f"{host.url}/image"))]) == text(server, [user(part(FILE))])
    assert len(host.requests) == 1
