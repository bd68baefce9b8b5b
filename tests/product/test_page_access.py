"""The page by keyboard, on a phone, in large text, and from another machine or a frame."""

import pytest
from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import PHONE, Chat, copy
from tests.product.conftest import KEY

WIDE = (
    "| " + "column | " * 12 + "\n|" + "-|" * 12 + "\n\n```\n" + "code " * 30 + "\n```\n" + "w" * 80
)


def overflowing(page):
    """The parts that would have to be scrolled sideways."""
    return page.locator("html, #view, #transcript, #panel, #sidebar").evaluate_all(
        "parts => parts.filter(part => part.scrollWidth > part.clientWidth).map(part => part.id)"
    )


@pytest.mark.parametrize(
    ("size", "font", "scheme"),
    [(PHONE, 16, "dark"), ({"width": 1280, "height": 720}, 32, "light")],
    ids=["phone", "text at 200%"],
)
def test_where_room_is_short_nothing_overflows_and_the_sides_are_drawers(
    server, own_page, size, font, scheme
):
    page = own_page
    chat = Chat(page, server)
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    page.context.new_cdp_session(page).send("Page.setFontSizes", {"fontSizes": {"standard": font}})
    expect(chat.message).to_have_css("font-size", f"{font * 15 // 16}px")
    chat.dictate(WIDE)
    chat.say("w" * 300)
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    expect(chat.button("Regenerate")).to_be_in_viewport(ratio=1)
    assert overflowing(page) == []
    accessible(page)

    for name, role in (("Chats", "navigation"), ("Settings and engine", "complementary")):
        expect(page.get_by_role(role)).to_be_hidden()
        chat.button(name).press("Enter")
        expect(page.get_by_role(role)).to_be_in_viewport(ratio=1)
        assert overflowing(page) == []
        accessible(page)
        page.keyboard.press("Tab")
        page.keyboard.press("Escape")
        expect(page.get_by_role(role)).to_be_hidden()
        expect(chat.button(name)).to_be_focused()


def test_the_keyboard_keeps_its_place(chat):
    page, keys = chat.page, chat.page.keyboard
    chat.message.focus()
    keys.type("one")
    keys.press("Shift+Enter")
    keys.type("two")
    keys.press("Tab")
    with chat.sending():
        keys.press("Enter")
    assert chat.texts_sent == ["one\ntwo"]
    chat.finish()
    expect(chat.message).to_be_focused()

    for name in ("What the model read", "Edit"):
        chat.button(name).press("Enter")
        expect(chat.message).not_to_be_focused()
        keys.press("Escape")
        expect(chat.button(name)).to_be_focused()
    with chat.sending():
        chat.button("Regenerate").press("Enter")
    expect(chat.message).to_be_focused()
    expect(page.locator("dialog")).to_have_count(0)


def test_escape_closes_what_is_open_before_it_stops_an_answer(chat, brake):
    with chat.held(brake, 4):
        chat.begin("sea")
    chat.button("Rename").click()
    chat.page.keyboard.press("Escape")
    chat.page.set_viewport_size(PHONE)
    expect(chat.titles).to_be_hidden()
    chat.button("Chats").click()
    chat.page.keyboard.press("Escape")
    expect(chat.titles).to_be_hidden()
    expect(chat.button("Stop")).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.answers).to_contain_text("stopped")


def test_the_keys_of_an_input_method_send_and_close_nothing(chat):
    chat.say("sea")
    chat.button("Edit").click()
    editor = chat.page.get_by_label("Edited message")
    for field in chat.message, editor:
        field.fill("海")
        # Chromium and Firefox send the first, and Safari the second.
        for composing in {"isComposing": True}, {"keyCode": 229}:
            for key in "Enter", "Escape":
                field.dispatch_event("keydown", {"key": key, **composing})
                assert field.evaluate("box => box.isConnected && box.value") == "海"
    expect(chat.questions).to_have_text(["sea"])


def test_it_works_over_plain_http_under_another_name_and_in_another_sites_frame(keyed, page):
    url, code = f"http://box.test:{keyed.port}/", "if tide:\n\tsail(  )\n    wait()"
    page.goto(f"{keyed.url}/health")
    frame = f"<iframe src={url} width=1200 height=680></iframe>"
    page.evaluate("frame => document.body.innerHTML = frame", frame)
    framed = page.frame_locator("iframe")
    framed.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    framed.get_by_label("Max tokens").fill("2")
    message = framed.get_by_label("Message", exact=True)
    assert message.evaluate("[isSecureContext, navigator.clipboard]") == [False, None]
    message.fill(code)
    message.press("Enter")
    expect(framed.get_by_label("Regenerate")).to_be_visible()
    copy(framed.get_by_label("Copy question"))
    message.press("ControlOrMeta+V")
    expect(message).to_have_value(code)


def test_a_page_whose_scripts_are_refused_names_the_flag(server, page):
    for path in "/", "/docs":
        page.goto(f"http://box.test:{server.port}{path}")
        page.evaluate("document.getAnimations().forEach(each => each.finish())")
        expect(page.get_by_text("--allowed-origins")).to_be_visible()
        page.goto(server.url + path)
        expect(page.get_by_text("--allowed-origins")).to_have_count(0)
    assert f"--allowed-origins http://box.test:{server.port}" in server.log
