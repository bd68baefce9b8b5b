"""Renders Markdown as it streams in.

Only the unfinished line, or table, is ever drawn again. One that grows tall is committed in parts,
because a terminal cannot go back to rows that have scrolled out of its window.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from shunter.cli.terminal import markup
from shunter.cli.terminal.live_rows import LiveRows

_PIECES = re.compile(r"\n|[^\n]{1,200}")
_FENCE = re.compile(r"\s*(?P<fence>`{3,}|~{3,})\s*(?P<language>[\w+#-]*)[^`]*")
_RULE = re.compile(r" *([-*_])( *\1){2,} *")
_MOST_LIVE_ROWS = 12
_MOST_LEXED_LINES = 100
"""A line is coloured in the light of those before it, so the work grows as their square."""


@dataclass(slots=True)
class _Code:
    fence: str
    syntax: Syntax | None
    lines: list[str] = field(default_factory=list)

    def ends_at(self, line: str) -> bool:
        return line.strip().startswith(self.fence) and not line.strip().strip(self.fence[0])

    def highlight(self, line: str) -> Text:
        if len(self.lines) > _MOST_LEXED_LINES * (3 if line else 1):
            self.lines.clear()
        self.lines.append(line)
        if self.syntax:
            whole = self.syntax.highlight("\n".join(self.lines) + "\n")
            end = len(whole) - 1
            if (coloured := whole[end - len(line) : end]).plain == line:
                return coloured
        return Text(line)


def _syntax(language: str) -> Syntax | None:
    """The theme uses the terminal's own colours, which suit its background."""
    lexer = Syntax("", language).lexer
    return Syntax("", lexer, theme="ansi_dark") if lexer else None


class MarkdownWriter:
    """It is given text without control characters, but for tabs and line feeds."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._screen = LiveRows(console.file)
        self._line = ""
        """What has not been committed of the unfinished line."""
        self._continued: tuple[Text, str] | None = None
        """The margin and style of a line whose start has been committed."""
        self._code: _Code | None = None
        self._table: list[str] = []
        self._widths: list[int] = []
        """Of the columns in the committed part of the table."""

    def write(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if piece == "\n":
                self._end_line()
            else:
                self._line += piece
                self._draw()

    def close(self) -> None:
        if self._line:
            self._end_line()
        self._end_table()

    @property
    def _width(self) -> int:
        """A terminal treats its last column specially."""
        return max(self._console.width - 1, 2)

    def _draw(self) -> None:
        if self._code:
            # One row, which only grows. The terminal wraps it, so that it is copied as one line.
            self._screen.show([self._line])
        elif not self._may_be_table():
            self._end_table()
            most = max(1, min(self._console.height - 2, _MOST_LIVE_ROWS))
            while len(rows := self._rows(self._line)) > most:
                self._commit_start(most)
            self._screen.show(rows)

    def _end_line(self) -> None:
        line = self._line
        if self._code:
            self._end_code_line(self._code, line)
        elif line.strip() and self._may_be_table():
            self._add_to_table(line)
        else:
            self._end_table()
            if self._continued:
                rows = self._rows(line)
            elif match := _FENCE.fullmatch(line):
                self._code = _Code(match["fence"], _syntax(match["language"]))
                rows = self._wrapped(Text(line, "dim"))
            elif _RULE.fullmatch(line):
                rows = self._wrapped(Text("─" * self._width, "dim"))
            else:
                rows = self._rows(line)
            self._screen.commit(rows)
        self._line, self._continued = "", None

    def _end_code_line(self, code: _Code, line: str) -> None:
        if code.ends_at(line):
            self._code, text = None, Text(line, "dim")
        else:
            text = code.highlight(line.expandtabs())
        # Tabs are kept for whoever copies the code, and the cursor cannot go back over a wrap.
        as_it_is = "\t" in line or cell_len(line) > self._width
        self._screen.commit([line if as_it_is else self._styled(text)])

    def _commit_start(self, rows: int) -> None:
        """Cuts the line where it wraps. Emphasis that spans the cut keeps its marks."""
        line = self._line
        cut = bisect_right(range(1, len(line)), rows, key=lambda at: len(self._rows(line[:at])))
        cut = line.rfind(" ", max(0, cut - self._width), cut + 1) + 1 or max(cut, 1)
        self._screen.commit(self._rows(line[:cut]))
        _, margin, style, _ = self._block(line)
        self._line, self._continued = line[cut:], (margin, style)

    def _may_be_table(self) -> bool:
        return not self._continued and self._line.lstrip()[:1] in ("", "|")

    def _add_to_table(self, line: str) -> None:
        self._table.append(line.expandtabs(1))
        rows, widths = self._table_rows()
        if len(rows) < self._console.height - 1:
            self._screen.show(rows)
        else:
            self._screen.commit(rows)
            self._table, self._widths = [], widths

    def _end_table(self) -> None:
        if self._table:
            self._screen.commit(self._table_rows()[0])
        self._table, self._widths = [], []

    def _table_rows(self) -> tuple[list[str], list[int]]:
        rows, widths = markup.table(self._table, self._widths)
        if max(row.cell_len for row in rows) > self._width:
            rows = [markup.inline(line) for line in self._table]
        return [each for row in rows for each in self._wrapped(row)], widths

    def _block(self, line: str) -> tuple[Text, Text, str, int]:
        if self._continued:
            margin, style = self._continued
            return margin, margin, style, 0
        first, others, style, start = markup.split_block(line)
        return (
            (first, others, style, start)
            if len(first) < self._width // 2
            else (Text(), Text(), "", 0)
        )

    def _rows(self, line: str) -> list[str]:
        first, others, style, start = self._block(line)
        rows = self._wrapped(markup.inline(line[start:].expandtabs(4), style), len(first))
        return [self._styled(others if at else first) + row for at, row in enumerate(rows)]

    def _wrapped(self, text: Text, margin: int = 0) -> list[str]:
        rows = text.wrap(self._console, max(self._width - margin, 2), overflow="fold")
        return [self._styled(row) for row in rows]

    def _styled(self, text: Text) -> str:
        with self._console.capture() as captured:
            self._console.print(text, end="", soft_wrap=True)
        return captured.get()
