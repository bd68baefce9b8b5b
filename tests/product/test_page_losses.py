"""The page says what the model read, and what it did not."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.monarch.checkpoints import FOLDER as MONARCH
from tests.product.accessibility import accessible
from tests.product.chat import CHAT, LONG, PHONE, VERSION_1, Chat
from tests.support.server import serve, wait_for
from tests.vision.tiny import converted

_picture = io.BytesIO()
Image.new("RGB", (40, 30), "teal").save(_picture, "PNG")
PNG = _picture.getvalue()
PNG_URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def vision():
    model, projector = converted("idefics3")
    with serve(model, "--mmproj", projector, "-c", 1024, "--threads", 1) as started:
        yield started


def hand_over(page, kind, name, media_type="image/png", data=PNG):
    """Pastes or drops a file."""
    page.evaluate(
        """([kind, name, type, bytes]) => {
          const data = new DataTransfer();
          data.items.add(new File([new Uint8Array(bytes)], name, { type }));
          const options = { bubbles: true, clipboardData: data, dataTransfer: data };
          const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
          document.querySelector("#message").dispatchEvent(new Kind(kind, options));
        }""",
        [kind, name, media_type, list(data)],
    )


def test_a_stopped_answer_is_sent_as_shown_and_a_question_without_one_is_marked(chat, brake):
    brake.allow(0)
    chat.begin("never mind")
    brake.wait_until_held()
    chat.button("Stop").click()
    expect(chat.page.locator(".user.unread")).to_contain_text("left out of later requests")
    brake.release()
    chat.server.wait_until_idle()

    chat.dictate("abcdefghijklmnopqrstuvwxyz")
    with chat.held(brake, 6):
        chat.begin("letters")
    assert chat.texts_sent == ["letters"]
    chat.page.keyboard.press("Escape")
    expect(chat.answers.last).to_contain_text("stopped")
    brake.release()
    shown = chat.answers.last.locator(".markdown").inner_text()
    chat.say("go on")
    assert chat.texts_sent == ["letters", shown, "go on"]
    expect(chat.page.locator(".user.unread")).to_have_count(1)


def test_a_system_message_that_no_answer_has_read_yet_is_marked(chat):
    title = chat.page.locator("#transcript summary").first
    chat.say("one")
    chat.set(system="Be brief.")
    expect(title).to_have_text("System message, for the next answer")
    assert "Be brief." not in chat.prompt()
    chat.say("two")
    expect(title).to_have_text("System message")
    assert "Be brief." in chat.prompt()


def test_summarised_and_dropped_messages_are_marked(chat):
    chat.set(system="Be brief.")
    for turn in range(9):
        chat.say(f"Turn {turn}: " + LONG * 60)
    metrics, prompt = chat.direct()["context_metrics"], chat.prompt()
    for mark, name in (("Summarised:", "summarized_messages"), ("Dropped:", "dropped_messages")):
        assert metrics[name] > 0
        expect(chat.page.locator(".mark", has_text=mark)).to_have_count(metrics[name])
    for question in chat.page.locator(".user").all():
        text, mark = (question.locator(part).text_content() for part in (".text", ".mark"))
        assert (text.strip() in prompt) == (not mark)
    expect(chat.answers.last.locator(".notice")).to_contain_text("outgrew the window")


def test_a_cut_message_is_marked_in_view_of_a_phone(chat):
    chat.page.set_viewport_size(PHONE)
    chat.dictate("words\n\n" * 30)
    chat.say("Start " + LONG * 450 + "MIDDLE " + LONG * 450 + "end")
    expect(chat.page.get_by_text("1 message had to be cut")).to_have_count(2)  # One is read aloud.
    expect(chat.answers.locator(".notice")).to_be_in_viewport(ratio=1)
    expect(chat.page.locator(".user .mark")).to_have_text("Cut: the model read only part of this")
    accessible(chat.page)
    chat.page.reload()
    expect(chat.answers.locator(".notice")).to_be_in_viewport(ratio=1)


def test_a_message_that_is_too_long_comes_back_and_is_cut_only_if_asked(vision, page):
    chat, text = Chat(page, vision), "Start " + LONG * 100 + "MIDDLE " + LONG * 100 + "end"
    chat.set(max_tokens=2)
    chat.say(text)
    expect(page.locator("#composer .error")).to_contain_text(
        "does not fit the model's window of 1,024"
    )
    expect(chat.message).to_have_value(text)
    expect(chat.message).to_have_attribute("aria-invalid", "true")
    expect(chat.questions).to_have_count(0)
    accessible(page)
    chat.press("Cut it to fit and send")
    expect(page.locator(".user .mark")).to_contain_text("Cut")
    prompt = chat.prompt()
    assert re.search(r"Start .*\[…\].* end", prompt, re.S)
    assert "MIDDLE" not in prompt


def test_monarch_is_shown_to_read_the_end_of_one_message(page):
    with serve(MONARCH / "tiny-monarch-char", "--threads", 1) as server:
        chat = Chat(page, server)
        window = server.get("/v1/models").json["data"][0]["max_model_len"]
        expect(page.get_by_label("System message")).to_be_hidden()
        expect(page.get_by_text("newest message alone")).to_be_visible()
        chat.set(max_tokens=3)
        chat.say("the 你好 soul")
        expect(chat.answers.locator(".notice")).to_contain_text("did not read 2 characters")
        assert chat.prompt() == "the  soul"

        text = "a" * 10 + "b" * window
        chat.say(text)
        assert chat.texts_sent == [text]
        assert chat.prompt() == "b" * window
        expect(chat.answers.last).to_contain_text(f"only the last {window} of your {window + 10}")
        expect(page.locator(".mark", has_text="Not read for the latest")).to_have_count(2)
        expect(page.locator("#context p")).to_have_text(
            f"{window} of {window} tokens. The window has slid past 13 more."
        )


def test_images_that_are_chosen_pasted_or_dropped_reach_the_model(vision, page):
    chat = Chat(page, vision)
    chat.set(max_tokens=4, temperature=0)
    with page.expect_file_chooser() as chooser:
        chat.button("Add image").click()
    chooser.value.set_files({"name": "chosen.png", "mimeType": "image/png", "buffer": PNG})
    for kind in ("paste", "drop"):
        hand_over(page, kind, f"{kind}.png")
    expect(page.locator("#composer img")).to_have_count(3)
    expect(page.locator("#composer img").first).to_have_css(
        "background-color", "rgb(255, 255, 255)"
    )  # The server lays transparency on white.
    chat.button("Remove paste.png").click()
    page.reload()
    expect(page.locator("#composer img")).to_have_count(2)
    accessible(page)

    held = []
    page.route(f"**{CHAT}", lambda route: held.append(route), times=1)
    chat.begin("what?")
    expect(chat.answers).to_contain_text("Sending the image")
    expect(chat.answers.locator("progress")).to_be_visible()
    wait_for(lambda: page.title() and held)  # Playwright runs handlers only within its calls.
    held[0].continue_()
    chat.finish()
    image = {"type": "image_url", "image_url": {"url": PNG_URL}}
    assert chat.texts_sent == [[image, image, {"type": "text", "text": "what?"}]]
    expect(page.locator("#context p")).to_contain_text(
        f"{chat.direct()['usage']['total_tokens']} of"
    )
    expect(page.locator("#composer img")).to_have_count(0)

    hand_over(page, "drop", "notes.pdf", "application/pdf")
    expect(page.get_by_text("notes.pdf is not a PNG, JPEG, WebP or GIF image.")).to_be_visible()
    hand_over(page, "drop", "torn.png", data=PNG[:20])
    expect(page.get_by_text("torn.png cannot be read as an image.")).to_be_visible()


def test_a_model_of_text_is_said_not_to_see_images(chat):
    hand_over(chat.page, "paste", "teal.png")
    expect(chat.page.get_by_text("This model reads only text.")).to_be_visible()
    chat.import_file(VERSION_1.read_bytes())
    chat.titles.get_by_text("Tides").click()
    expect(chat.questions).to_have_count(2)
    chat.say("and now?")
    expect(chat.answers.last).to_contain_text("did not see 1 earlier image")
    expect(chat.page.locator(".user .mark").first).to_have_text("The model did not see the images")
