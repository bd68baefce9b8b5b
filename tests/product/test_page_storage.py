"""Chats outlast reloads, other tabs and a full disk, and move between browsers as files."""

import json
import os

from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import VERSION_1, Chat
from tests.support.server import wait_for


def another_tab(chat):
    return Chat(chat.page.context.new_page(), chat.server, chat.page.url)


def test_a_chat_its_settings_and_its_draft_outlast_a_reload_and_the_reference(chat):
    page = chat.page
    chat.set(system="Be brief.", top_k=7)
    chat.dictate("Ahoy")
    chat.say("the harbour")
    chat.message.fill("half a thou")
    for leave in (
        page.reload,
        lambda: [page.goto(chat.server.url + path) for path in ("/docs", "/")],
    ):
        leave()
        expect(chat.message).to_have_value("half a thou")
    chat.say("go on")
    assert chat.texts_sent == ["Be brief.", "the harbour", "Ahoy", "go on"]
    assert chat.sent["top_k"] == 7


def test_an_unsent_edit_outlasts_a_reload_and_another_chat_until_it_is_sent_or_cancelled(chat):
    page, editor = chat.page, chat.page.get_by_label("Edited message")
    chat.import_file(VERSION_1.read_bytes())
    chat.titles.get_by_text("Tides").click()
    expect(chat.questions).to_have_count(2)
    chat.button("Edit").last.click()
    editor.fill("never mind")
    chat.button("Cancel").click()
    chat.button("Edit").first.click()
    editor.fill("What is the sea?")
    chat.button("Remove teal.png").click()
    chat.button("New chat").click()
    page.go_back()
    expect(editor).to_have_value("What is the sea?")
    page.reload()
    chat.press("Send edit")
    assert chat.texts_sent == ["Be brief.", "What is the sea?"]
    expect(chat.message).to_be_focused()
    chat.button("Previous version").first.click()
    expect(chat.questions).to_have_text(["What is this?", "And when is it high?"])
    expect(editor).to_have_count(0)


def test_chats_are_listed_renamed_found_and_deleted(chat):
    page = chat.page
    chat.say("about boats")
    chat.button("New chat").click()
    chat.set(top_k=3)
    chat.say("about <b>trains</b>")
    assert chat.texts_sent == ["about <b>trains</b>"]
    expect(chat.titles).to_have_text(["about <b>trains</b>", "about boats"])

    chat.titles.last.click()
    expect(chat.questions).to_have_text(["about boats"])
    expect(page.get_by_label("Top k")).to_have_value("")
    chat.button("Rename").click()
    accessible(page)
    page.keyboard.type("Ships\n")
    expect(chat.titles.last).to_be_focused()
    page.get_by_label("Search titles").fill("shi")
    expect(chat.titles).to_have_text(["Ships"])

    chat.button("Delete").click()
    page.keyboard.press("Enter")  # The focus starts on Cancel.
    chat.button("Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(chat.questions).to_have_count(0)
    page.reload()
    expect(chat.titles).to_have_text(["about <b>trains</b>"])


def test_a_reload_keeps_all_that_had_come_of_an_answer(chat, brake):
    chat.dictate("abcdefghijklmnopqrstuvwxyz" * 4)
    with chat.held(brake, 9):
        chat.begin("letters")
    shown = chat.answers.locator(".markdown").inner_text()
    chat.page.reload()
    brake.release()
    expect(chat.answers).to_contain_text("interrupted")
    expect(chat.button("Retry")).to_be_visible()
    chat.say("go on")
    assert chat.texts_sent == ["letters", shown, "go on"]


def test_an_answer_goes_on_while_another_chat_is_open(chat, brake):
    chat.dictate("all of the answer")
    brake.allow(2)
    chat.begin("first")
    chat.button("New chat").click()
    expect(chat.answers).to_have_count(0)
    brake.release()
    chat.say("second")
    chat.page.go_back()
    expect(chat.answers).to_contain_text("all of the answer")


def test_two_tabs_share_a_chat_and_keep_their_own_drafts(server, own_page, brake):
    page = own_page
    # Time stands still, or a stalled machine would make the first tab seem to have crashed.
    page.context.add_init_script("Date.now = () => 1760000000000")
    chat = Chat(page, server)
    chat.set(max_tokens=6)
    chat.dictate("first answer")
    brake.allow(3)
    chat.begin("one")
    other = another_tab(chat)
    expect(other.answers).to_contain_text("being answered in another tab")
    other.message.fill("two")
    other.message.press("Enter")
    expect(other.page.get_by_role("alert").filter(has_text="Another tab")).to_be_visible()
    chat.message.fill("mine")
    brake.release()
    expect(other.button("Regenerate")).to_be_visible()
    with other.sending():
        other.message.press("Enter")
    assert other.texts_sent == ["one", "first answer", "two"]
    expect(chat.questions).to_have_text(["one", "two"])
    chat.page.reload()
    expect(chat.message).to_have_value("mine")

    other.button("Delete").click()
    other.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(chat.questions).to_have_count(0)
    expect(chat.message).to_have_value("mine")


def test_tabs_that_write_unknown_to_each_other_lose_nothing(server, own_page):
    page = own_page
    page.context.add_init_script("BroadcastChannel.prototype.postMessage = () => {}")
    chat = Chat(page, server)
    chat.set(max_tokens=2)
    chat.say("root")
    chat.page.reload()
    other = another_tab(chat)
    chat.say("left")
    other.say("right")

    def stored():
        return [m["text"] for m in other.export()["chats"][0]["messages"] if m["role"] == "user"]

    wait_for(lambda: stored() == ["root", "left", "right"])


def test_a_full_disk_is_said_and_loses_nothing(server, own_page):
    page = own_page
    browser = page.context.new_cdp_session(page)
    browser.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    chat = Chat(page, server)
    text = os.urandom(40_000).hex()
    chat.message.fill(text)
    warning = page.get_by_text("Chats are not being saved. The browser's storage is full.")
    expect(warning).to_be_visible()
    assert chat.export()["chats"][0]["draft"] == text
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(warning).to_be_visible()

    browser.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    expect(warning).to_be_hidden()
    expect(another_tab(chat).message).to_have_value(text)


def test_a_newer_database_is_left_alone_and_the_chat_still_works(server, own_page):
    page = own_page
    page.goto(f"{server.url}/health")
    page.evaluate("new Promise(done => indexedDB.open('shunter', 99).onsuccess = () => done())")
    chat = Chat(page, server)
    expect(page.get_by_text("belong to a newer version")).to_be_visible()
    chat.set(max_tokens=2)
    chat.say("sea")
    assert len(chat.export()["chats"][0]["messages"]) == 2
    assert page.evaluate("indexedDB.databases()") == [{"name": "shunter", "version": 99}]


def test_where_storage_is_denied_the_page_says_so_and_works_on(server, own_page):
    page = own_page
    # So Firefox does, with cookies blocked.
    page.add_init_script(
        """for (const name of ["indexedDB", "sessionStorage", "BroadcastChannel"]) {
          const get = () => { throw new DOMException("Insecure", "SecurityError"); };
          Object.defineProperty(window, name, { get });
        }"""
    )
    chat = Chat(page, server)
    expect(page.get_by_text("Chats are not being saved")).to_be_visible()
    chat.set(max_tokens=2)
    chat.say("sea")
    chat.button("Edit").click()
    page.get_by_label("Edited message").fill("land")
    chat.button("New chat").click()
    chat.titles.click()
    expect(page.get_by_label("Edited message")).to_have_value("land")
    assert len(chat.export()["chats"][0]["messages"]) == 2


def test_a_file_of_version_1_opens_and_is_exported_as_it_came(chat):
    chat.import_file(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n"))
    expect(chat.page.get_by_text("Imported 2 chats.")).to_be_visible()
    chat.page.reload()
    chat.titles.get_by_text("Tides").click()
    expect(chat.questions).to_have_text(["What is this?", "And when is it high?"])
    expect(chat.page.get_by_alt_text("teal.png")).to_be_visible()
    expect(chat.answers.last).to_contain_text("1 of 2")
    expect(chat.message).to_have_value("Thanks, and")
    expect(chat.page.get_by_label("System message")).to_have_value("Be brief.")

    chat.import_file(VERSION_1.read_bytes())
    expect(chat.page.get_by_text("has nothing new")).to_be_visible()
    exported = chat.export()
    exported["chats"] = [each for each in exported["chats"] if each["messages"]]
    assert exported == json.loads(VERSION_1.read_text())


def test_an_export_carries_on_in_another_browser(chat, browser):
    chat.dictate("Ahoy 🚂")
    chat.say("héllo")
    exported = chat.export()
    with browser.new_context() as context:
        elsewhere = Chat(context.new_page(), chat.server)
        elsewhere.import_file(exported)
        elsewhere.titles.click()
        expect(elsewhere.questions).to_have_count(1)
        assert elsewhere.export() == exported
        elsewhere.say("more")
        assert elsewhere.texts_sent == ["héllo", "Ahoy 🚂", "more"]


def test_a_bad_file_is_refused_whole_with_its_fault(chat):
    good = VERSION_1.read_text()

    def edited(old, new):
        assert old in good
        return good.replace(old, new, 1).encode()

    for contents, fault in [
        (good[:-40].encode(), "is not JSON, or is incomplete"),
        (b'{"conv": {}, "messages": []}', "is not a file of Shunter's chats"),
        (good.encode("utf-16"), "is not saved as UTF-8"),
        (good.replace("Tides", "Marées").encode("cp1252", "replace"), "is not saved as UTF-8"),
        (b"null", "is not a file of Shunter's chats"),
        (edited('"version": 1', '"version": 2'), "version 2 of the format. Upgrade Shunter"),
        (edited('"title": "Lost"', '"title": 7'), "chats[1].title must be a text"),
        (edited("data:image/png;base64,", "/x?"), "images[0].url must be a data: URL"),
        (edited('"parent": null', '"parent": "a1"'), "must be questions and their answers"),
        (edited('"id": "a3"', '"id": "a2"'), "must be questions and their answers"),
        (edited('"id": "q1"', '"id": "constructor"'), "messages[0].id must be"),
    ]:
        chat.import_file(contents)
        expect(chat.page.locator("#sidebar .error")).to_contain_text(fault)
        expect(chat.titles).to_have_text(["New chat"])
