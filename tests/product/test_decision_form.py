"""The decision form in Chromium, against the tiny Vela packages."""

import json
import re

import pytest
from playwright.sync_api import expect

from shunter.decisions.state import read_state
from tests.decisions.vela import PACKAGES
from tests.product.accessibility import accessible
from tests.support.server import serve

ROUTE = "**/v1/systemone"
HOSTILE = "<img src=x onerror=alert(1)>"
TEXT = f"🚂🚂 I am <b>Tom Baker</b>, of 12 Quay Street. {HOSTILE} 🚂 today."
LONG = "I was charged twice. " * 400
OBJECT = r"""{"request": "🚂 Who wrote?", "7": "Tom 🚂 Baker",
  "Source": {"é": [1.0, 1e-7], "a": null}, "answer": "It was 🚂 Tom Baker,\nof Quay Street."}"""


@pytest.fixture(scope="module")
def vela():
    with serve(PACKAGES["decoder"], "--pins", "none", "-c", 1024, "--threads", 1) as server:
        yield server


def open_form(page, server, text=TEXT, *questions):
    """Each question is a kind, and what to type under some labels."""
    page.goto(server.url)
    page.get_by_label("Text", exact=True).fill(text)
    for _ in range(2 if questions else 0):
        page.get_by_role("button", name="Remove question 1").click()
    for number, (kind, typed) in enumerate(questions, 1):
        page.get_by_role("button", name="Add a question").click()
        expect(control(page, number, "Kind")).to_be_focused()
        control(page, number, "Kind").select_option(label=kind)
        for label, value in typed.items():
            control(page, number, label).fill(value)


def control(page, number, label):
    return page.get_by_role("group", name=f"Question {number}", exact=True).get_by_label(
        label, exact=True
    )


def decide(page):
    with page.expect_response(ROUTE) as response:
        page.get_by_role("button", name="Decide").click()
    return response.value.request.post_data_json, response.value.json()


def refused(page, field, words):
    page.get_by_role("button", name="Decide").click()
    expect(page.locator(".task [role=alert]")).to_contain_text(words)
    expect(field).to_be_focused()
    expect(field).to_have_attribute("aria-invalid", "true")


def test_all_five_kinds_are_asked_at_once_and_shown_with_their_figures(vela, page):
    open_form(
        page,
        vela,
        TEXT,
        ("Yes or no", {"Question": HOSTILE}),
        ("One of several", {"Options": f"\tsales: money: in\n\n 2\n1\tone\n__proto__\n{HOSTILE}"}),
        ("Score", {"Levels": "low\nat 10:30\nhigh"}),
        ("Any of several", {"Options": "pay\nship", "Threshold": "0,4"}),
        ("Spans", {"Labels": "PERSON: a name\nPLACE", "Threshold": "1%"}),
    )
    sent, reply = decide(page)
    options = {"sales": "money: in", "2": None, "1": "one", "__proto__": None, HOSTILE: None}
    expected = [
        {"type": "noul", "instructions": HOSTILE, "criteria": {}},
        {"type": "choice", "criteria": options},
        {"type": "score", "criteria": ["low", "at 10:30", "high"]},
        {"type": "set", "criteria": {"pay": None, "ship": None}, "threshold": 0.4},
        {"type": "span", "criteria": {"PERSON": "a name", "PLACE": None}, "threshold": 0.01},
    ]
    assert json.dumps(list(sent["questions"].values())) == json.dumps(expected)

    answers, spans = reply["answers"], reply["spans"]["q5"]
    figures = [
        [answers["q1"]["noul"], 1 - answers["q1"]["noul"]],
        answers["q2"]["probabilities"].values(),
        answers["q3"]["probabilities"].values(),
        reply["sets"]["q4"]["probabilities"].values(),
        [span["probability"] for span in spans],
    ]
    articles = page.locator(".outcome article")
    expect(articles).to_have_count(5)
    for article, shares in zip(articles.all(), figures, strict=True):
        shown = [
            float(each.strip("<>%")) for each in article.locator(".figure").all_text_contents()
        ]
        assert shown == pytest.approx([100 * share for share in shares], abs=0.1)
    expect(articles.nth(1).locator("b")).to_have_text(answers["q2"]["choice"])
    expect(articles.nth(3)).to_contain_text("Threshold 40%")
    expect(articles.nth(4)).to_contain_text("Threshold 1%")
    assert spans
    assert page.locator(".highlighted mark").all_text_contents() == [s["text"] for s in spans]
    assert page.locator(".highlighted").text_content() == TEXT
    assert page.locator(".task img").count() == 0
    accessible(page)

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 320, "height": 640})
    accessible(page)
    assert page.locator("#view").evaluate("view => view.scrollWidth <= view.clientWidth")


def test_spans_in_a_json_object_are_marked_in_the_text_that_they_count_in(vela, page):
    ask = "Spans", {"Labels": "PERSON", "Threshold": "0"}
    open_form(page, vela, f"\ufeff{OBJECT}\r\n", ask, ask, ask)
    control(page, 2, "About").select_option("7")
    control(page, 3, "About").select_option("Source")
    _, reply = decide(page)
    texts = [json.loads(OBJECT)["answer"], "Tom 🚂 Baker", '{"a":null,"é":[1.0,1e-07]}']
    shown = page.locator(".highlighted")
    expect(shown).to_have_count(3)
    assert shown.all_text_contents() == texts
    for paragraph, spans in zip(shown.all(), reply["spans"].values(), strict=True):
        assert paragraph.locator("mark").all_text_contents() == [s["text"] for s in spans] != []

    page.get_by_label("Text", exact=True).fill('{"answer": "Tom"}')
    expect(page.get_by_text("The form has changed since this answer.")).to_be_visible()
    refused(page, control(page, 2, "About"), "no key “7”")


def test_the_page_sorts_any_text_into_the_parts_that_the_server_does(vela, page):
    numbers = (
        "[1, -0, -0.0, 1.50, 1E2, 1e16, 1e15, 0.0001, 0.00001, 1e-100, 12345678901234567890123]"
    )
    texts = [
        OBJECT,
        '  {"b": "x", "10": "y", "2": "z", "__proto__": "w"} ',
        '{"PROMPT": "a", "user": ["b", {}], "response": true}',
        f'{{"tools": {numbers}}}',
        r'{"note": {"😀": 1, "\uffff": 2, "ab": "\"\\\u00e9\u0001\n\/\u007f", '
        '"a": [[], {"2": 1, "10": 2}]}}',
        '{"broken": ',
        '["an", "array"]',
    ]
    page.goto(vela.url)
    parts = """async texts => {
        const { readState } = await import("./page/decisions/state.js");
        return texts.map(text =>
          [...readState(text).parts].map(([name, part]) => [name, part.text]));
    }"""
    expected = [list(map(list, read_state(text).parts.items())) for text in texts]
    assert page.evaluate(parts, texts) == expected


def test_a_mistake_is_named_in_the_forms_words_at_its_field(vela, page):
    open_form(page, vela, " ")
    text, labels = page.get_by_label("Text", exact=True), control(page, 2, "Labels")
    refused(page, text, "Write the text")
    text.fill("Tom")
    for typed, words in {
        "A\n\n : nameless": "Line 3 has no name",
        "A: one\n\tA: two": "Line 2 repeats “A” of line 1",
        "\n": "Give 1 to 255 labels",
    }.items():
        labels.fill(typed)
        refused(page, labels, words)
        expect(labels).to_have_value(typed)
    accessible(page)
    labels.fill("A")
    control(page, 2, "Threshold").fill("50")
    refused(page, control(page, 2, "Threshold"), "from 0 to 1")
    control(page, 2, "Threshold").fill("")

    for typed, words in {
        LONG: re.compile(r"^The text would go partly unread.*Shorten the text.*--truncate-state"),
        '{"a": 1, "a": 2}': "duplicate JSON key 'a'",
        "{}": "The JSON object has no keys",
        '{"answer": " "}': "The answer part of the text is empty",
    }.items():
        text.fill(typed)
        refused(page, text, words)
        expect(text).to_have_value(typed)

    text.fill("Tom")
    page.get_by_text("More options").nth(1).click()
    control(page, 2, "Id").fill("q1")
    refused(page, control(page, 2, "Id"), "Question 1 has the id q1")
    control(page, 2, "Id").fill("pii")
    control(page, 2, "Head").select_option("broad")
    assert decide(page)[1]["span_heads"] == {"pii": "broad"}
    expect(page.locator(".outcome")).to_contain_text("Head: broad")


def test_the_old_answer_goes_while_a_new_one_runs_and_escape_stops_it(vela, page):
    open_form(page, vela)
    decide(page)
    expect(page.locator(".outcome article")).to_have_count(2)
    held = []
    page.route(ROUTE, lambda route: held.append(route))
    button = page.get_by_role("button", name="Decide")
    button.dblclick()
    expect(page.get_by_role("progressbar", name="Waiting for the model")).to_be_visible()
    expect(page.locator(".outcome article")).to_have_count(0)
    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(page.locator(".task [role=status]", has_text="Stopped.")).to_be_visible()
    expect(button).to_be_focused()
    assert len(held) == 1

    page.route(ROUTE, lambda route: route.abort())
    page.get_by_label("Text", exact=True).press("Control+Enter")
    expect(page.locator(".task [role=alert]")).to_contain_text("The server is not answering")
    expect(page.get_by_label("Text", exact=True)).to_have_value(TEXT)


def test_what_was_typed_survives_a_reload_and_a_visit_to_the_reference(vela, page):
    open_form(page, vela, OBJECT, ("Score", {"Question": "How sure?", "Levels": "no\nyes"}))
    control(page, 1, "About").select_option("Source")
    before, _ = decide(page)
    page.reload()
    page.get_by_role("link", name="API").click()
    page.get_by_role("link", name="Console").click()
    assert decide(page)[0] == before

    kept = json.loads(page.evaluate("sessionStorage['shunter.decisions']"))
    assert (kept["version"], kept["questions"][0]["criteria"]) == (1, "no\nyes")
    damaged = kept | {"text": 7, "questions": [None, {"kind": "riddle", "criteria": []}]}
    for draft in damaged, kept | {"version": 2}:
        page.evaluate("draft => sessionStorage['shunter.decisions'] = draft", json.dumps(draft))
        page.reload()
        expect(control(page, 2, "Kind")).to_be_visible()


def test_a_text_that_was_cut_is_said_to_be_and_a_missing_head_is_refused(page):
    flags = "--pins", "none", "-c", 1024, "--threads", 1, "--truncate-state"
    with serve(PACKAGES["unified"], *flags) as server:
        open_form(page, server, json.dumps({"context": LONG, "answer": "Tom Baker"}))
        decide(page)
        expect(page.locator(".outcome")).to_contain_text("not read the end of these parts: context")
        page.get_by_text("More options").nth(1).click()
        control(page, 2, "Head").select_option("broad")
        refused(page, control(page, 2, "Head"), "no such head")
