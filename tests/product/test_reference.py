"""`/docs` in Chromium, against real servers."""

import json
import re

from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import hanging_up
from tests.product.conftest import KEY

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def send(page, body=None):
    if body:
        page.get_by_label("Request body", exact=True).fill(json.dumps(body))
    page.get_by_role("button", name="TRY", exact=True).click()


def reply(page):
    return page.locator("api-request pre code").first


def test_every_route_is_listed_and_an_example_is_sent_as_it_stands(server, page):
    page.goto(f"{server.url}/docs")
    paths = server.get("/openapi.json").json["paths"]
    listed = page.locator("[part~=section-navbar-path] .mono-font")
    expect(listed).to_have_text(list(paths))

    page.locator("#link-chat").press("Enter")
    send(page)
    expect(reply(page)).to_contain_text('"model": "<i>tiny</i>"')
    expect(page.get_by_role("button", name="TRY", exact=True)).to_be_focused()
    accessible(page)

    page.locator("api-request select").select_option("Streamed")
    send(page)
    expect(reply(page)).to_contain_text("data: [DONE]")

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("button", name="SCHEMA").first.click()
    expect(page.locator("api-request .tr", has_text="top_logprobs").first).to_contain_text("20")
    expect(page.locator("rapi-doc")).to_have_css("background-color", "rgb(23, 24, 26)")
    accessible(page)
    page.get_by_role("button", name="Routes").click()
    expect(page.locator("#link-health")).to_be_visible()


def test_a_stream_is_shown_as_it_comes_and_escape_stops_it_on_the_server_too(server, brake, page):
    server.wait_until_idle()
    before = server.engine()["total_tokens_generated"]
    page.goto(f"{server.url}/docs#complete")
    brake.allow(5)
    send(page, {"prompt": "sea", "max_tokens": 2000, "ignore_eos": True, "stream": True})
    expect(page.get_by_label("The stream so far")).to_contain_text('"object":"text_completion"')
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport()
    with hanging_up(server):
        page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="TRY", exact=True)).to_be_focused()
    brake.release()
    server.wait_until_idle()
    assert server.engine()["total_tokens_generated"] - before < 2000


def test_it_works_behind_a_prefix_with_a_key_that_it_never_shows(keyed, page):
    def proxy(route):
        url = route.request.url
        assert url.startswith(f"{keyed.url}/llm/")
        route.continue_(url=url.replace("/llm/", "/", 1))

    page.route("**/*", proxy)
    page.goto(f"{keyed.url}/llm/docs#complete")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    send(page)
    expect(reply(page)).to_contain_text('"finish_reason"')
    page.get_by_role("button", name="CURL").click()
    curl = page.locator("code.language-shell")
    expect(curl).to_contain_text(re.compile(r"/llm/v1/completions.*Bearer YOUR_KEY", re.S))
    expect(page.get_by_text(KEY[:6])).to_have_count(0)


def test_a_server_that_is_down_is_said_to_be_and_can_be_tried_again(server, page):
    page.route("**/openapi.json", lambda route: route.abort(), times=1)
    page.goto(f"{server.url}/docs#health")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    page.get_by_role("button", name="Try again").click()
    page.route("**/health", lambda route: route.abort(), times=1)
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    expect(page.locator("api-request .response-message")).to_contain_text("not answering")
    send(page)
    expect(reply(page)).to_contain_text('"status": "ok"')
    expect(page.get_by_role("alert")).to_have_count(0)


def test_markup_in_a_models_name_or_a_reply_stays_text(server, page):
    page.goto(f"{server.url}/docs#describe-model")
    send(page)
    expect(reply(page)).to_contain_text('"id": "<i>tiny</i>"')
    expect(page.get_by_label("id", exact=True)).to_have_value("<i>tiny</i>")
    assert page.locator("rapi-doc i").count() == 0
    accessible(page)
    page.click("#link-complete")
    send(page, {"prompt": HOSTILE, "echo": True, "max_tokens": 1})
    expect(reply(page)).to_contain_text(HOSTILE)
    assert page.locator("rapi-doc img, rapi-doc script").count() == 0


def test_only_the_reference_may_have_style_attributes(server):
    home, docs = (
        server.get(path, {"Accept": "text/html"}).headers["Content-Security-Policy"]
        for path in ("/", "/docs")
    )
    assert "unsafe" not in home and docs == f"{home}; style-src-attr 'unsafe-inline'"
