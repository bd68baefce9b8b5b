"""What a terminal emulator shows of Markdown that streams in."""

import io
import random
import re

import pyte
import pytest
from rich.console import Console

from shunter.cli.terminal.markdown import MarkdownWriter
from tests.product.terminal import Screen


def written(text, step=3, columns=40, lines=8):
    file = io.StringIO()
    size = {"width": columns, "height": lines}
    writer = MarkdownWriter(Console(file=file, **size, color_system="standard", no_color=False))
    for at in range(0, len(text), step):
        writer.write(text[at : at + step])
    writer.close()
    return file.getvalue()


def screen_after(text, step=3, columns=40, lines=8):
    screen = Screen(columns, lines)
    pyte.Stream(screen).feed(written(text, step, columns, lines).replace("\n", "\r\n"))
    return screen


def shown(text, **options):
    return "\n".join(screen_after(text, **options).rows).rstrip()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("## Title\n\ntext", "Title\n\ntext"),
        ("**a** *b* _c_ ~~d~~ `**e**` ***f***", "a b c d **e** f"),
        ("这是**重点**。", "这是重点。"),
        ("[docs](http://a.test/x_y_z)", "docs (http://a.test/x_y_z)"),
        ("> quoted\n- one\n  * two\n7. seven", "│ quoted\n• one\n  • two\n7. seven"),
        ("- " + "word " * 9, "• " + "word " * 6 + "word\n  word word"),
        ("a\n---\nb", f"a\n{'─' * 39}\nb"),
        ("|a|bb|\n|-|:-:|\n|**ccc**|d|\nend", "a   │ bb\n────┼───\nccc │ d\nend"),
        ("````md\n```\n# **x**\n````\n**y**", "````md\n```\n# **x**\n````\ny"),
    ],
)
def test_marks_become_styles(source, expected, step):
    assert shown(source, step=step) == expected


@pytest.mark.parametrize(
    "source",
    [
        "<div>a</div> <!-- b --> &lt; :smile:",
        "2*3*4, a**2 + b**2, 2 * 3 * 4",
        "__init__ snake_case_name",
        r"\(x\) C:\_a\*b* [bold]x[/bold]",
        "src/*/a/*.py *args, **kwargs",
        "table[i](x) **open",
        "[1]: http://a.test",
        "#include <a.h>",
        "|x| is at most |y|\n|| true",
        "| piped\n| again\nend",
        "    # A comment in indented code",
        ">= 5\n>>> print(1)",
    ],
)
def test_text_that_only_looks_like_markup_stays(source):
    assert shown(source) == source


def test_emphasis_and_code_are_styled():
    rows = screen_after("a **b**\n```python\ns = '''\ndef\n'''\ndef f(): ...\n```", lines=20).buffer
    assert (rows[0][0].bold, rows[0][2].bold) == (False, True)
    in_string, keyword, name = rows[3][0].fg, rows[5][0].fg, rows[2][0].fg
    assert len({in_string, keyword, name}) == 3


def test_plain_text_is_only_ever_appended():
    assert written("one two\n\nthree") == "one two\n\nthree\n"


def test_a_long_line_of_code_is_left_for_the_terminal_to_wrap():
    line = "\tx = " + "1 + " * 200 + "1"
    assert f"{line}\n" in written(f"```python\n{line}\n```")


@pytest.mark.parametrize("seed", range(30))
def test_no_word_is_lost_or_repeated_in_any_window(seed):
    rng, numbers = random.Random(seed), iter(range(10**6))

    def words(most, between=" "):
        forms = "w{}", "w{}", "**w{}**", "`w{}`", "<w{}>", "[a](w{})", "語w{}"
        chosen = rng.choices(forms, k=rng.randint(1, most))
        return between.join(form.format(next(numbers)) for form in chosen)

    blocks = [
        lambda: rng.choice(["", "# ", "> ", "    - ", "+ "]) + words(70, rng.choice([" ", ""])),
        lambda: (
            rng.choice(["", "|a|b|\n|-|-|\n"])
            + "\n".join(f"| {words(1)} | {words(3)} |" for _ in range(rng.randint(1, 15)))
        ),
        lambda: f"```python\n{words(3)}\n{words(60)}\n```",
        lambda: "",
    ]
    source = "\n".join(rng.choice(blocks)() for _ in range(5))
    window = {"columns": rng.randint(10, 90), "lines": rng.randint(3, 20)}
    text = re.sub(r"[\s│]", "", shown(source, step=rng.choice([5, 20, 999]), **window))
    assert re.findall(r"w\d+", text) == re.findall(r"w\d+", source)
