"""The page of a server with several models."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import PHONE, Chat, copied
from tests.supervisor.support import several, signal_model, state, statuses
from tests.support.models import tiny_gguf
from tests.support.server import TINY, wait_for


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    adapters = {"poet": tiny_gguf("llama-biased-lora")}
    models = {
        "experts": TINY,
        "llama": {"model": tiny_gguf("llama-biased"), "lora-modules": adapters},
        "embed": tiny_gguf("bert"),
        "broken": "./missing.gguf",
    }
    with several(tmp_path_factory.mktemp("page"), {"threads": 1, "models": models}) as started:
        yield started


def test_a_model_loads_in_plain_view_and_each_chat_keeps_its_own(front, page):
    chat, picker = Chat(page, front), page.get_by_label("Model", exact=True)
    chat.set(max_tokens=6, temperature=0)
    chat.say("for the experts")
    expect(page.locator("#experts p")).to_contain_text(re.compile(r"[1-9] tokens routed"))

    chat.button("New chat").click()
    picker.select_option("llama")
    expect(page.locator("#model-status")).to_have_text("Not loaded")
    expect(chat.gauge("Running")).to_have_text("–")
    expect(page.locator("#experts")).to_be_hidden()
    assert state(front, "llama") == "unloaded"
    chat.message.fill("for the llama")
    chat.message.press("Enter")
    wait_for(lambda: "pid" in statuses(front)["llama"])
    signal_model(front, "llama", signal.SIGSTOP)
    try:
        expect(chat.answers).to_contain_text(re.compile(r"Loading llama · \d+ s"))
        page.set_viewport_size(PHONE)
        expect(page.locator("#model-status")).to_be_in_viewport(ratio=1)
        accessible(page)
    finally:
        signal_model(front, "llama", signal.SIGCONT)
    page.set_viewport_size({"width": 1280, "height": 720})
    chat.finish()
    plain = copied(chat.button("Copy answer"))

    picker.select_option(label="poet (adapter of llama)")
    expect(chat.answers.locator(".figures")).to_contain_text("llama")
    chat.press("Regenerate")
    adapted = chat.direct(model="poet")["choices"][0]["message"]["content"]
    assert copied(chat.button("Copy answer")) == adapted != plain
    assert "for the llama" in chat.prompt()
    expect(chat.gauge("Running")).to_have_text("0")

    page.reload()
    expect(picker).to_have_value("poet")
    later = Chat(page.context.new_page(), front, page.url)
    expect(later.page.get_by_label("Model", exact=True)).to_have_value("poet")
    chat.titles.last.click()
    expect(picker).to_have_value("experts")


def test_the_view_follows_the_models_task_and_a_failed_load_is_explained(front, page):
    chat, picker = Chat(page, front), page.get_by_label("Model", exact=True)
    chat.message.fill("a draft")
    picker.select_option("embed")
    expect(page.get_by_role("region", name="Console")).to_be_visible()
    expect(page.get_by_role("navigation")).to_be_hidden()

    picker.select_option("broken")
    expect(page.locator("#view .error")).to_contain_text("missing.gguf")
    chat.button("Load").click()
    expect(page.locator("#news")).to_contain_text("missing.gguf")
    expect(page.locator("#model-status")).to_have_text("Failed to load")
    accessible(page)

    picker.select_option("experts")
    expect(chat.message).to_have_value("a draft")
    expect(picker).to_be_focused()
