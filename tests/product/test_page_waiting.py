"""Waiting, refusals, and servers that go away."""

import re

from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import CHAT, LONG, PHONE, Chat, hanging_up
from tests.product.conftest import KEY
from tests.support.models import tiny_model
from tests.support.server import TINY, launch, serve, wait_for


def test_the_queue_and_the_reading_of_a_prompt_are_shown(chat, brake):
    brake.allow(0)
    ahead = chat.server.send("POST", "/v1/completions", {"prompt": "sea", "max_tokens": 1})
    brake.wait_until_held()
    chat.begin(LONG * 150)
    expect(chat.answers).to_contain_text(re.compile(r"Waiting in the queue · \d+ s"))
    expect(chat.page.locator(".figures")).to_be_empty()
    accessible(chat.page)
    brake.allow(2)
    assert ahead.getresponse().status == 200
    ahead.close()
    expect(chat.answers).to_contain_text(re.compile(r"Reading the prompt: [1-9][\d,]* of 1,\d+"))
    assert 0 < chat.answers.locator("progress").evaluate("bar => bar.position") < 1
    brake.release()
    chat.finish()
    expect(chat.answers.locator("progress")).to_be_hidden()


def test_instruments_follow_an_answer_until_it_is_stopped(chat, brake):
    page, before = chat.page, chat.server.engine()["total_tokens_generated"]
    chat.amend(ignore_eos=True, max_tokens=1900)
    brake.allow(5)
    chat.begin("sea")
    expect(chat.gauge("Running")).to_have_text("1")
    expect(page.locator("#experts p")).to_contain_text(re.compile("3 layers by 4 experts, [1-9]"))
    painted = page.locator("canvas").evaluate("map => map.toDataURL()")

    def moving():
        brake.allow(3)
        page.wait_for_event("response")
        return chat.gauge("Tokens/s").text_content() != "0"

    wait_for(moving)
    expect(chat.gauge("Expert hits")).to_have_text(re.compile(r"[1-9]\d*%"))
    wait_for(lambda: page.locator("canvas").evaluate("map => map.toDataURL()") != painted)

    with hanging_up(chat.server):
        chat.button("Stop").click()
    brake.release()
    expect(chat.gauge("Running")).to_have_text("0")
    assert chat.server.engine()["total_tokens_generated"] - before < 1900


def test_the_map_is_of_the_pages_own_reply_even_once_the_server_forgets_it(chat):
    page, server = chat.page, chat.server
    server.post(CHAT, {"messages": [{"content": "another caller"}], "max_tokens": 9})
    expect(page.locator("#experts p")).to_contain_text(" 0 tokens routed")
    chat.say("sea")
    expect(page.locator("#experts p")).to_contain_text(" 5 tokens routed")
    with page.expect_response(lambda response: response.status == 404):
        for _ in range(2):
            server.post("/v1/batch", {"prompts": ["d"] * 128, "max_tokens": 2})
    with page.expect_response("**/v1/monitor?*"):
        page.evaluate("dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#experts p")).to_contain_text(" 5 tokens routed")
    expect(page.locator("#trouble")).to_be_empty()


def test_a_bad_setting_is_marked_in_the_forms_words_and_the_message_is_kept(chat):
    page = chat.page
    chat.set(repetition_penalty=0, max_tokens="1,000")
    page.set_viewport_size(PHONE)
    chat.message.fill("first")
    for label, words, good in (
        ("Max tokens", "Max tokens must be a whole number", "2"),
        ("Repetition penalty", "Repetition penalty: Input should be greater than", "1"),
    ):
        chat.message.press("Enter")
        field = page.get_by_label(label)
        expect(field).to_be_focused()
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(page.locator("#sampling .error")).to_contain_text(words)
        expect(page.locator("#sampling .error")).to_be_in_viewport()
        expect(chat.message).to_have_value("first")
        field.fill(good)
        expect(page.locator("#sampling .error")).to_have_count(0)
        page.keyboard.press("Escape")
    chat.say("second")
    expect(chat.questions).to_have_text(["second"])


def test_the_page_outlives_its_server_and_follows_the_next(page, brake):
    flags = "--served-model-name", "old", "--moe-stream", "--threads", 1
    with serve(TINY, *flags, prelude=brake.prelude) as old:
        chat = Chat(page, old)
        chat.set(max_tokens=4)
        brake.allow(0)
        chat.begin("are you there?")
        expect(chat.answers).to_contain_text(re.compile("queue|Reading"))
        expect(chat.gauge("Served")).to_have_text("0")
    brake.release()
    expect(chat.answers).to_contain_text("The connection to the server was lost")
    expect(page.locator("#trouble")).to_contain_text("The server is not answering")
    expect(chat.gauge("Running")).to_have_text("–")
    chat.button("Retry").click()
    expect(chat.answers).to_contain_text("The server is not answering")
    accessible(page)

    chat.message.fill("a draft")
    flags = "--port", old.port, "--served-model-name", "new", "--threads", 1
    with launch("serve", tiny_model("llama"), *flags):
        expect(page.locator("#model")).to_have_text("new")
        expect(page.locator("#news")).to_contain_text("no longer has old")
        expect(page.locator("#trouble")).to_be_empty()
        expect(page.locator("#experts")).to_be_hidden()
        chat.press("Retry")
        assert (chat.sent["model"], chat.texts_sent) == ("new", ["are you there?"])
        expect(chat.answers).to_contain_text(re.compile(r"\d tokens? in"))
        expect(chat.message).to_have_value("a draft")


def test_a_first_load_that_fails_recovers(server, page):
    page.route("**/v1/models", lambda route: route.abort())
    page.goto(server.url)
    expect(page.locator("#trouble")).to_contain_text("The server is not answering")
    page.unroute("**/v1/models")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    expect(page.locator("#trouble")).to_be_empty()


def test_the_key_is_asked_for_until_it_is_right_and_lasts_for_the_tab(keyed, page):
    page.goto(keyed.url)
    expect(page.get_by_role("dialog")).to_be_visible()
    accessible(page)
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Enter the key").click()
    for prompt, key in (("needs a key", "guess"), ("is wrong", KEY)):
        expect(page.get_by_role("dialog")).to_contain_text(prompt)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()

    chat = Chat(page, keyed)
    chat.set(max_tokens=2)
    chat.say("sea")
    expect(chat.answers).to_contain_text(re.compile(r"\d tokens? in"))
    assert "s3cret" not in str(chat.export())
    other = page.context.new_page()
    other.goto(keyed.url)
    expect(other.get_by_role("dialog")).to_contain_text("needs a key")
