"""The web page and the API's reference, in Chromium."""

import base64
import io
import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.decisions.vela import PACKAGES
from tests.monarch.checkpoints import FOLDER as MONARCH
from tests.product.conftest import KEY
from tests.support.server import serve, wait_for
from tests.vision.tiny import converted

CHAT = "/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>&amp;'

expect.set_options(timeout=30_000)


def say(page, text, **settings):
    for name, value in settings.items():
        page.fill(f"#sampling [name={name}]", str(value))
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def answer(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".assistant > p").last.text_content()


def direct(server, messages, **fields):
    return server.post(CHAT, {"messages": messages, **fields}).json


def gauge(page, name):
    return page.locator("#gauges div", has_text=name).locator("dd")


def test_browsers_get_the_page_and_other_clients_json(server):
    home = server.get("/", {"Accept": "text/html,*/*"})
    assert home.text.startswith("<!doctype html>")
    assert "default-src 'none'" in home.headers["Content-Security-Policy"]
    assert server.get("/", {"Accept": "*/*"}).json["name"] == "Shunter"
    assert server.get("/page/../pages.py").status == 404


def test_a_chat_shows_what_the_api_answers(server, page):
    page.goto(server.url)
    settings = {"temperature": 0.7, "seed": 3, "max_tokens": 12}
    messages = [{"role": "system", "content": "Be brief."}]
    page.fill("#system", "Be brief.")
    for text in ("the harbour", "and the boats?"):
        messages.append({"role": "user", "content": text})
        assert say(page, text, **settings)["messages"] == messages
        reply = direct(server, messages, **settings)
        messages.append(reply["choices"][0]["message"])
        assert answer(page) == messages[-1]["content"]
    expect(page.locator("#context p")).to_have_text(
        f"{reply['usage']['total_tokens']} of 2,048 tokens."
    )


def test_instruments_follow_an_answer_until_it_is_stopped(server, page):
    def endless(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    page.goto(server.url)
    page.route(f"**{CHAT}", endless)
    before = server.engine()["total_tokens_generated"]
    say(page, "sea", max_tokens=1900)
    expect(gauge(page, "Running")).to_have_text("1")
    expect(gauge(page, "Tokens/s")).not_to_have_text("0")
    expect(gauge(page, "Expert hits")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator("#experts p")).to_contain_text(re.compile(r"3 layers by 4 experts, [1-9]"))
    painted = page.locator("canvas").evaluate("map => map.toDataURL()")
    wait_for(lambda: page.locator("canvas").evaluate("map => map.toDataURL()") != painted)

    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    server.wait_until_idle()
    assert server.engine()["total_tokens_generated"] - before < 1900


def test_summarised_messages_are_marked(server, page):
    page.goto(server.url)
    for turn in range(8):
        sent = say(page, f"{turn} " + "the boats leave at dawn " * 60, max_tokens=4, seed=1)
        answer(page)
    metrics = direct(server, sent["messages"], max_tokens=4)["context_metrics"]
    assert metrics["summarized_messages"] > 0, metrics
    expect(page.locator("[data-fate=Summarised]")).to_have_count(metrics["summarized_messages"])
    expect(page.locator("[data-fate=Dropped]")).to_have_count(metrics["dropped_messages"])


def test_a_cut_message_is_said_to_be_cut(server, page):
    page.goto(server.url)
    say(page, "sea", max_tokens=4)
    answer(page)
    expect(page.locator(".notice")).to_have_count(0)
    say(page, "the boats leave at dawn " * 900)
    expect(page.locator(".assistant .notice")).to_have_text(re.compile("1 message had to be cut"))
    expect(page.locator("#context p")).to_contain_text("1 cut")


def test_characters_that_the_model_cannot_read_are_counted(page):
    with serve(MONARCH / "tiny-monarch-char", "--threads", 1) as server:
        page.goto(server.url)
        say(page, "the 你好 soul", max_tokens=2)
        expect(page.locator(".assistant .notice")).to_contain_text("did not read 2 characters")
        wait_for(lambda: "dropped_characters=2" in server.log)


def test_the_map_is_of_the_pages_own_reply_even_once_the_server_forgets_it(server, page):
    page.goto(server.url)
    direct(server, [{"content": "another caller"}], max_tokens=9, ignore_eos=True)
    expect(page.locator("#experts p")).to_contain_text(" 0 tokens routed")
    say(page, "sea", max_tokens=5, temperature=0)
    expect(page.locator("#experts p")).to_contain_text(" 4 tokens routed")
    with page.expect_response(lambda response: response.status == 404):
        for _ in range(2):
            server.post("/v1/batch", {"prompts": ["d"] * 128, "max_tokens": 2})
    with page.expect_response("**/v1/monitor"):
        pass
    expect(page.locator("#experts p")).to_contain_text(" 4 tokens routed")
    expect(page.locator("#trouble")).to_be_hidden()


def test_markup_from_anybody_stays_text(server, page):
    event = {"choices": [{"delta": {"content": MARKUP, "reasoning": MARKUP}}]}
    stream = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    page.goto(server.url)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream))
    say(page, MARKUP)
    expect(page.locator(".turn p")).to_have_text([MARKUP] * 3)
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    expect(page.locator("#transcript img, #transcript script, #model i")).to_have_count(0)


def test_a_refusal_is_shown_and_the_chat_goes_on(server, page):
    page.goto(server.url)
    say(page, "first", repetition_penalty=0)
    expect(page.locator(".assistant .error")).to_contain_text("repetition_penalty")
    sent = say(page, "second", repetition_penalty=1, max_tokens=2)
    assert [message["content"] for message in sent["messages"]] == ["second"]


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_phone_needs_no_sideways_scrolling(server, page, path):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.url + path)
    if path == "/":
        say(page, "w" * 300, max_tokens=4)
        answer(page)
    else:
        page.get_by_text(CHAT, exact=True).click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_key_is_asked_for_until_it_is_right(keyed, page):
    page.goto(keyed.url)
    for prompt, key in (("needs a key", "guess"), ("is wrong", KEY)):
        expect(page.get_by_role("dialog")).to_contain_text(prompt)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    say(page, "sea", max_tokens=4, temperature=0)
    assert answer(page)


def test_the_reference_has_every_route_and_its_fields(server, page):
    page.goto(f"{server.url}/docs")
    paths = list(server.get("/openapi.json").json["paths"])
    expect(page.locator("main > details > summary > code")).to_have_text(paths)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    chat = page.locator("main > details").first
    chat.get_by_text("messages", exact=True).click()
    expect(chat.get_by_text("role", exact=True).first).to_be_visible()
    expect(chat.locator("li", has_text="top_logprobs").first).to_contain_text("maximum 20")


def test_an_uploaded_image_reaches_the_model(page):
    picture = io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]
    model, projector = converted("idefics3")
    with serve(model, "--mmproj", projector, "--threads", 1) as server:
        page.goto(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add image").click()
        chooser.value.set_files(
            {"name": "teal.png", "mimeType": "image/png", "buffer": picture.getvalue()}
        )
        expect(page.get_by_alt_text("teal.png")).to_be_visible()
        say(page, "what?", temperature=0, max_tokens=6)
        reply = direct(server, [{"content": content}], temperature=0, max_tokens=6)
        assert answer(page) == reply["choices"][0]["message"]["content"]
        expect(page.locator("#context p")).to_contain_text(f"{reply['usage']['total_tokens']} of")


def test_a_decisions_spans_are_highlighted(page):
    text = "🚂🚂 I am <b>Tom Baker</b>, of 12 Quay Street. Write to tom@example.com 🚂 today."
    with serve(PACKAGES["unified"], "--pins", "none", "--threads", 1) as server:
        page.goto(server.url)
        page.fill("[name=text]", text)
        page.get_by_label("Threshold").fill("0.01")
        with page.expect_response("**/v1/systemone") as response:
            page.get_by_role("button", name="Decide").click()
        spans = response.value.json()["spans"]["spans"]
        assert spans
        expect(page.locator("mark")).to_have_text([span["text"] for span in spans])
        assert page.locator("#highlighted").text_content() == text
        expect(page.locator("#chat")).to_be_hidden()


@pytest.mark.parametrize(
    ("flags", "shown", "words"),
    [([], ".error", "would go partly unread"), (["--truncate-state"], ".notice", "did not read")],
    ids=["refused", "truncated"],
)
def test_a_text_that_is_too_long_to_decide_on_is_said_to_be(page, flags, shown, words):
    with serve(PACKAGES["decoder"], "--pins", "none", "-c", 512, "--threads", 1, *flags) as server:
        page.goto(server.url)
        page.fill("[name=labels]", "")
        page.get_by_role("button", name="Decide").click()
        expect(page.locator("#verdict p")).to_have_text([re.compile("% yes")])
        page.fill("[name=text]", "I was charged twice. " * 200)
        page.get_by_role("button", name="Decide").click()
        expect(page.locator(f"#verdict {shown}")).to_contain_text(words)
        expect(page.locator("#verdict b")).to_have_count(len(flags))
