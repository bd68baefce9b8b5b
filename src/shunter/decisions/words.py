"""The two ways of cutting text: into words, which are scored, and units, which share a label."""

import re
from collections.abc import Iterator

# The range from U+8C48 is wider than CJK, but it is the one that the models were trained with.
CJK = "\u2e80-\u31ff\u3400-\u4dbf\u4e00-\u9fff\u8c48-\ufaff\ufe30-\ufe4f\uff00-\uffef"
LINK_PREFIX = r"(?:https?://|www\.)"
PUNCTUATION = ".,;:!?"

_WORD_LINK = rf"(?P<prefix>{LINK_PREFIX})[^\s{CJK}]+"
_OTHER_WORD = rf"@[a-z0-9_]+|[{CJK}]|[^\W{CJK}]+(?:-[^\W{CJK}]+)*|\S"
_WORD = re.compile(f"{_WORD_LINK}|{_OTHER_WORD}", re.IGNORECASE)
_ADDRESS = re.compile(r"[a-z0-9._%+-]+(?P<domain>@[a-z0-9.-]+\.[a-z]{2,})?", re.IGNORECASE)
_UNIT = re.compile(rf"""(?P<prefix>{LINK_PREFIX})[^\s{CJK}\])}}>"'“”]+|(?:[^\W{CJK}]|[@.+-])+|\S""")


def find_words(text: str) -> Iterator[tuple[int, int]]:
    """Links, e-mail addresses, handles, CJK characters, hyphenated words and other characters."""
    end = no_address_before = 0
    while word := _WORD.search(text, end):
        start, end = word.start(), _end(word, PUNCTUATION + ")]}>\"'”’»")
        # Looking for an address afresh at every word of "a.b.c..." would take quadratic time.
        if start >= no_address_before and not word["prefix"]:
            address = _ADDRESS.match(text, start)
            if address and address["domain"]:
                end = address.end()
            elif address:
                no_address_before = address.end()
        yield start, end


def find_units(text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while unit := _UNIT.search(text, end):
        end = _end(unit, PUNCTUATION)
        yield unit.start(), end


def _end(match: re.Match[str], trailing: str) -> int:
    """A link gives back the punctuation that follows it."""
    if not match["prefix"]:
        return match.end()
    start = match.end("prefix")
    return start + max(1, len(match.string[start : match.end()].rstrip(trailing)))
