"""The console for embeddings and reranking in Chromium, against real servers."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import copied
from tests.support.encoders import WINDOW
from tests.support.models import tiny_gguf
from tests.support.server import serve

HOSTILE = "<img src=x onerror=alert(1)> 🚂"
TEXTS = ["the sea", "no land", HOSTILE]
LONG = "the sea and no " * 100


@pytest.fixture(scope="module")
def embedder():
    with serve(tiny_gguf("bert"), "--threads", 1) as server:
        yield server


def refused(page, verb, label, words):
    page.get_by_role("button", name=verb, exact=True).click()
    expect(page.locator(".task [role=alert]")).to_contain_text(words)
    expect(page.get_by_label(label, exact=True)).to_be_focused()


def fits_a_dark_phone(page):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 320, "height": 640})
    accessible(page)
    assert page.locator("#view").evaluate("view => view.scrollWidth <= view.clientWidth")


def test_texts_get_their_similarities_and_vectors_that_can_be_copied(embedder, page):
    page.goto(embedder.url)
    page.get_by_label("Texts").fill("\n\n".join(f"\t{text} " for text in TEXTS))
    page.reload()
    page.get_by_role("button", name="Embed").click()

    data = embedder.post("/v1/embeddings", {"input": TEXTS}).json["data"]
    vectors = [each["embedding"] for each in data]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cells = page.locator(".matrix td")
    expect(cells).to_have_count(9)
    shown = list(map(float, cells.all_text_contents()))
    assert shown == pytest.approx((units @ units.T).ravel(), abs=0.0051)
    expect(page.locator(".matrix tbody th").last).to_have_text(f"3. {HOSTILE}")
    assert page.locator(".task img").count() == 0
    for name, expected in ("Copy vector 2", vectors[1]), ("Copy all vectors", vectors):
        assert json.loads(copied(page.get_by_role("button", name=name))) == expected
    accessible(page)
    fits_a_dark_phone(page)


def test_a_refusal_names_its_line_or_field_and_a_cut_is_said(embedder, page):
    page.goto(embedder.url)
    texts = page.get_by_label("Texts")
    texts.fill("\n")
    refused(page, "Embed", "Texts", "Write at least one text")
    texts.fill("sea\n" * 65)
    refused(page, "Embed", "Texts", "up to 64 texts")
    texts.fill(f"sea\n\n{LONG}")
    refused(page, "Embed", "Texts", f"Line 3 is longer than the model's {WINDOW} tokens")
    assert texts.evaluate("box => box.value.slice(box.selectionStart, box.selectionEnd)") == LONG

    page.get_by_label("Cut what is too long").check()
    page.get_by_text("More options").click()
    page.get_by_label("Embed as").select_option("query")
    refused(page, "Embed", "Embed as", "no prompts for queries")
    page.get_by_label("Embed as").select_option("")
    page.get_by_label("Dimensions").fill("9999")
    refused(page, "Embed", "Dimensions", "This model's vectors have")
    page.get_by_label("Dimensions").fill("8")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome")).to_contain_text("The model did not read all of 1 text.")
    expect(page.locator(".outcome")).to_contain_text("Vectors of 8 dimensions")


def test_documents_are_ranked_with_their_scores(page):
    with serve(tiny_gguf("xlm-roberta-reranker"), "--threads", 1) as server:
        page.goto(server.url)
        page.get_by_label("Query").fill(" ")
        refused(page, "Rank", "Query", "Write the query")
        page.get_by_label("Query").fill("the sea")
        page.get_by_label("Documents").fill(f"sea\n{LONG}")
        refused(page, "Rank", "Documents", "Line 2 is longer, with the query,")
        page.get_by_label("Documents").fill("\n".join(TEXTS))
        page.get_by_text("More options").click()
        page.get_by_label("Instruction").fill("Be fair")
        refused(page, "Rank", "Instruction", "takes no instruction")
        page.get_by_label("Instruction").fill("")

        for logits in False, True:
            page.get_by_label("Show logits").set_checked(logits)
            page.get_by_role("button", name="Rank", exact=True).click()
            expect(page.locator("thead th").last).to_have_text("Logit" if logits else "Score")
            body = {"query": "the sea", "documents": TEXTS, "raw_scores": logits}
            results = server.post("/v1/rerank", body).json["results"]
            expect(page.locator("tbody bdi")).to_have_text([TEXTS[r["index"]] for r in results])
            shown = list(map(float, page.locator(".figure").all_text_contents()))
            assert shown == pytest.approx([r["relevance_score"] for r in results], rel=1e-3)
        assert page.locator(".task img").count() == 0
        fits_a_dark_phone(page)
