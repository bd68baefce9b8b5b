"""Styles single lines of Markdown. Only marks that become a style are left out.

A CommonMark parser would drop tags and link targets, resolve escapes in `\\(x\\)` and `C:\\_a`, and
take `__init__` and `2*3*4` for emphasis. A model's text is full of such things.
"""

import re
from collections.abc import Sequence
from itertools import zip_longest

from rich.text import Text

_OPENS = r"(?<![\w*/\\~.)\]])"
_INLINE = re.compile(
    rf"""
      (?<!`) (?P<ticks>`+) (?!`) (?P<code>.+?) (?<!`) (?P=ticks) (?!`)
    | (?<![\w\]]) \[ (?P<label>[^\[\]]+) \] \( (?P<target>[^\s()]+) \)
    | {_OPENS} (?P<mark>\*{{1,3}}|~~|_) (?=[^\s*_/]) (?P<inner>.+?) (?<![\s\\/]) (?P=mark) (?![\w*])
    """,
    re.VERBOSE | re.ASCII,
)
_STYLES = {"*": "italic", "_": "italic", "**": "bold", "***": "bold italic", "~~": "strike"}
_BLOCK = re.compile(
    r"(?P<indent> {0,24})"
    r"(?:(?<! {4})(?P<heading>#{1,6}) +|(?P<quote>>(?: |$))|(?P<item>[-*+]|\d{1,9}[.)]) +)?"
)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_HEADER_RULE = re.compile(r"[\s|:-]*-[\s|:-]*")


def inline(source: str, style: str = "") -> Text:
    text, done = Text(style=style), 0
    for match in _INLINE.finditer(source):
        text.append(source[done : match.start()])
        done = match.end()
        if match["code"]:
            text.append(match["code"], "bold cyan")
        elif match["label"]:
            text.append(inline(match["label"], "underline")).append(f" ({match['target']})", "dim")
        else:
            text.append(inline(match["inner"], _STYLES[match["mark"]]))
    return text.append(source[done:])


def split_block(line: str) -> tuple[Text, Text, str, int]:
    """The margin of a line's first row and of its others, its style, and where its text starts."""
    match = _BLOCK.match(line)
    assert match
    margin, style = Text(match["indent"]), ""
    if match["heading"]:
        style = "bold underline" if len(match["heading"]) < 3 else "bold"
    elif match["quote"]:
        return margin.append("│ ", "dim"), margin, style, match.end()
    elif match["item"]:
        margin.append("• " if match["item"] in "-*" else f"{match['item']} ", "yellow")
    return margin, Text(" " * len(margin)), style, match.end()


def table(lines: Sequence[str], least: Sequence[int]) -> tuple[list[Text], list[int]]:
    """Its rows, and the widths of its columns, which are at `least` as given.

    Without those it begins here, and lines that have no rule under the first are no table.
    """
    if not least and not (lines[1:] and _HEADER_RULE.fullmatch(lines[1])):
        return [inline(line) for line in lines], []
    cells = [
        None if at == 1 and not least else [inline(each.strip()) for each in _cells(line)]
        for at, line in enumerate(lines)
    ]
    lengths = ([cell.cell_len for cell in row] for row in cells if row)
    widths = [max(column) for column in zip_longest(least, *lengths, fillvalue=0)]
    rows = []
    for at, row in enumerate(cells):
        if row is None:
            rows.append(Text("─┼─".join("─" * width for width in widths), "dim"))
            continue
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
        rows.append(Text().append(" │ ", "dim").join(row))
        if at == 0 and cells[1:2] == [None]:
            rows[0].stylize("bold")
    return rows, widths


def _cells(line: str) -> list[str]:
    return _CELL_BORDER.split(line.strip().removeprefix("|").removesuffix("|"))
