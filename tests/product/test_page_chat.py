"""Asking, editing and stopping on the web page, and its Markdown."""

import re

import pytest
from playwright.sync_api import expect

from tests.product.accessibility import accessible
from tests.product.chat import CHAT, copied

DOCUMENT = """# Tides

Some **bold** and `a<b`, and [a link](https://example.com/a?b=1&c=2).

3. three
4. four

   ```sh
   ls "$HOME"
   ```

| Port | Boats |
|---|--:|
| Hull | 12 |

```python
def tide(x):
\treturn x < 1  # &amp;
```

> The end.
"""
HOSTILE = """<img src=/x onerror="document.title=1"><script>document.title=1</script>

<iframe src=/x></iframe><style>*{display:none}</style><svg onload=alert(1)><form action=/x>

![secret](/x?chat) ![far](http://127.0.0.1:9/x) ![](data:image/png;base64,AAAA) ![r][r]

[a](javascript:alert(1)) [b](JaVa&#x53;cript:alert(1)) [c](data:text/html,x) [d](/x) [e](//x/)
<javascript:alert(1)> [f](http://127.0.0.1:9/x "\\" onclick=\\"alert(1)")

```"><img src=/x>
</code></pre><img src=/x>
```

```html
<img src=/x onerror=alert(1)>
```

[r]: http://127.0.0.1:9/x
"""


def test_browsers_get_the_page_and_other_clients_json(server):
    home = server.get("/", {"Accept": "text/html,*/*"})
    assert home.text.startswith("<!doctype html>")
    assert "default-src 'none'" in home.headers["Content-Security-Policy"]
    assert home.headers["X-DNS-Prefetch-Control"] == "off"
    assert server.get("/", {"Accept": "*/*"}).json["name"] == "Shunter"
    assert server.get("/page/../page.py").status == 404


def test_a_chat_shows_what_the_api_answers(chat):
    chat.set(system="Be brief.", temperature="0,7", seed=3, max_tokens=12)
    texts = ["Be brief."]
    for text in ("the harbour", "and the boats?"):
        chat.say(text)
        assert chat.texts_sent == [*texts, text]
        assert (chat.sent["temperature"], chat.sent["seed"]) == (0.7, 3)
        reply = chat.direct()
        texts += text, reply["choices"][0]["message"]["content"]
        assert copied(chat.button("Copy answer").last) == texts[-1]
    total = reply["usage"]["total_tokens"]
    expect(chat.page.locator("#context p")).to_have_text(f"{total} of 2,048 tokens.")
    expect(chat.answers.last).to_contain_text("reached the token limit")


def test_edits_and_regenerated_answers_keep_the_old_ones(chat):
    for question, answer in (("one", "first"), ("two", "second")):
        chat.dictate(answer)
        chat.say(question)
    chat.dictate("again")
    chat.press("Regenerate")
    assert chat.texts_sent == ["one", "first", "two"]
    expect(chat.answers.last).to_contain_text(re.compile("again.*2 of 2", re.S))

    chat.button("Edit").first.click()
    chat.page.get_by_label("Edited message").fill("uno")
    accessible(chat.page)
    chat.press("Send edit")
    assert chat.texts_sent == ["uno"]
    expect(chat.questions).to_have_text(["uno"])

    for step in (chat.button("Previous version").first, chat.button("Previous version").last):
        step.click()
        expect(step).to_be_focused()
    chat.page.reload()
    chat.say("three")
    assert chat.texts_sent == ["one", "first", "two", "second", "three"]


def test_a_double_click_neither_stops_an_answer_nor_sends_the_next(chat, brake):
    chat.message.fill("sea")
    with chat.held(brake, 4):
        chat.button("Send").dblclick()
    chat.message.fill("not yet")
    chat.button("Stop").dblclick(delay=100)
    expect(chat.answers).to_contain_text("stopped")
    expect(chat.questions).to_have_text(["sea"])
    expect(chat.message).to_have_value("not yet")
    expect(chat.message).to_be_focused()


def test_a_long_answer_is_followed_until_the_reader_scrolls_up(chat, brake):
    chat.dictate("".join(f"line {number}\n\n" for number in range(100)))
    brake.allow(250)
    chat.begin("count")
    expect(chat.answers).to_contain_text("line 30")
    expect(chat.button("Copy answer")).to_be_in_viewport()
    chat.page.locator("#transcript").press("Home")
    expect(chat.questions).to_be_in_viewport()
    brake.release()
    chat.finish()
    expect(chat.questions).to_be_in_viewport()
    chat.button("Go to the end").click()
    expect(chat.page.get_by_text("line 99", exact=True)).to_be_in_viewport()


def test_markdown_has_tables_links_and_code_to_copy(chat):
    chat.dictate(DOCUMENT)
    chat.say("**not bold**")
    answer = chat.answers.locator(".markdown")
    expect(chat.questions).to_have_text("**not bold**")
    expect(answer.get_by_role("heading")).to_have_text("Tides")
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("ol")).to_have_attribute("start", "3")
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a?b=1&c=2")
    expect(answer.get_by_role("cell", name="12")).to_have_css("text-align", "right")
    expect(answer.locator(".hljs-keyword")).to_have_text(["def", "return"])
    assert copied(chat.button("Copy code").last) == "def tide(x):\n\treturn x < 1  # &amp;"
    for scheme in ("light", "dark"):
        chat.page.emulate_media(color_scheme=scheme)
        accessible(chat.page)


def test_markdown_hides_no_word_of_an_answer(chat):
    blocks = [
        "> " * 200 + "quoted",
        "- " * 200 + "listed",
        "| a | b |\n|-|-|\n| `x | y` | spare |\n| c \\| d | c |\n| | e | f\n| g",
        "> h | i\n> -|-\n> j | k | l",
        "[source]: https://example.com/unused",
        "```py title\ncode\n```",
    ]
    text = "\n\n".join(blocks)
    shown = chat.page.evaluate(
        """async (text) => {
          const markdown = new (await import("./page/chat/markdown.js")).Markdown();
          markdown.show(text, false);
          return document.body.appendChild(markdown.node).innerText;
        }""",
        text,
    )
    assert re.findall(r"\w+", shown) == re.findall(r"\w+", text)


@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_markdown_that_grows_is_drawn_as_if_it_came_whole(chat, ending):
    text = (DOCUMENT + "\nTitle\n===\n\n- a\n\n- b\n\n      code\n\n1\n\n2. c\n").replace(
        "\n", ending
    )
    differing = chat.page.evaluate(
        """async (text) => {
          const { Markdown } = await import("./page/chat/markdown.js");
          const growing = new Markdown();
          for (let end = 1; end <= text.length; end++) {
            const [part, whole] = [text.slice(0, end), new Markdown()];
            growing.show(part, true);
            whole.show(part, true);
            const [a, b] = [growing, whole].map(({ node }) =>
              node.innerHTML.replace(/ data-language="\\w+"/g, ""));
            if (a !== b) return [a, b];
          }
        }""",
        text,
    )
    assert differing is None


def test_hostile_markdown_is_inert(chat):
    page, fetched = chat.page, []
    page.context.on("request", lambda request: fetched.append(request.url))
    chat.set(system=HOSTILE)
    chat.dictate(HOSTILE)
    chat.say(HOSTILE[:80])
    expect(chat.answers).to_contain_text("<script>document.title=1</script>")
    expect(chat.answers.locator(".hljs-tag")).to_have_text("<img src=/x onerror=alert(1)>")
    assert HOSTILE[:80] in chat.prompt()
    page.reload()
    expect(chat.answers).to_contain_text("</code></pre><img src=/x>")

    expect(
        page.locator("#columns").locator("img, script, iframe, style, [onload], [action]")
    ).to_have_count(0)
    links = chat.answers.locator("a").evaluate_all(
        "links => links.map(a => [a.href, a.rel, a.target, a.getAttributeNames().length])"
    )
    assert links == [["http://127.0.0.1:9/x", "noopener noreferrer", "_blank", 4]] * 3
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    expect(page).to_have_title("<i>tiny</i> · Shunter")
    assert not [url for url in fetched if "/x" in url]


def test_reasoning_is_shown_as_text_and_not_sent_back(chat):
    delta = '{"choices": [{"delta": {"content": "Yes.", "reasoning": "<b>Hm</b>"}}]}'
    stream = f"data: {delta}\n\ndata: [DONE]\n\n"
    chat.page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream), times=1)
    chat.say("Well?")
    chat.page.get_by_text("Reasoning, which is not sent back").click()
    expect(chat.page.get_by_text("<b>Hm</b>")).to_be_visible()
    chat.say("Sure?")
    assert chat.sent["messages"][1] == {"role": "assistant", "content": "Yes."}
