"""A command's help, as plain text in which no word is cut or broken, however narrow the screen."""

import inspect
import shutil
import textwrap
from collections.abc import Iterable, Mapping

_WIDEST = 100
_DESCRIPTION = " " * 6

Sections = Mapping[str, Iterable[tuple[str, str]]]
"""By title: each entry's names, and what it means."""


def help_text(usage: str, description: str, sections: Sections, epilogue: str = "") -> str:
    blocks = [_wrapped(usage), *map(_wrapped, inspect.cleandoc(description).split("\n\n"))]
    for title, entries in sections.items():
        lines = [_wrapped(f"{title}:")]
        for names, meaning in entries:
            lines += [_wrapped(names, "  "), _wrapped(meaning, _DESCRIPTION)]
        blocks.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, [*blocks, _wrapped(epilogue)]))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()),
        min(shutil.get_terminal_size().columns, _WIDEST),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
