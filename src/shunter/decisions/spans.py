"""From a probability for each word and label to labelled ranges of the text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shunter.decisions.words import CJK, LINK_PREFIX, PUNCTUATION, find_units
from shunter.plan import Array

_NO_LABEL = -1
_BRACKETS = "[](){}<>\"'“”‘’«»‹›〈〉《》「」『』【】"
_LINK = re.compile(f"{LINK_PREFIX}[^{CJK}]*", re.IGNORECASE)


class Span(NamedTuple):
    label: int
    start: int
    end: int
    probability: float


def decode_spans(text: str, words: Array, probabilities: Array, threshold: float) -> list[Span]:
    """`words` holds starts and ends, and `probabilities` is `[word, label]`."""
    best = probabilities.max(axis=1)
    labels = np.where(best > threshold, probabilities.argmax(axis=1), _NO_LABEL)
    for members in _labelled_by_unit(text, words, labels):
        votes: defaultdict[int, float] = defaultdict(float)
        for word in members:
            votes[labels[word]] += best[word]
        labels[members[0] : members[-1] + 1] = max(votes, key=votes.__getitem__)

    spans, last = [], 0
    for label, run in groupby(labels.tolist()):
        first, last = last, last + len(list(run))
        if label != _NO_LABEL:
            start, end = _trim(text, int(words[first, 0]), int(words[last - 1, 1]))
            spans.append(Span(label, start, end, float(probabilities[first:last, label].mean())))
    return [span for span in spans if span.start < span.end]


def clip_spans(text: str, spans: list[Span], low: int, high: int) -> Iterator[Span]:
    for span in spans:
        start, end = _trim(text, max(span.start, low), min(span.end, high))
        if start < end:
            yield span._replace(start=start, end=end)


def _labelled_by_unit(text: str, words: Array, labels: Array) -> Iterator[list[int]]:
    """The labelled words that start in one unit, wherever there are several."""
    (labelled,) = np.nonzero(labels != _NO_LABEL)
    if len(labelled) < 2:
        return
    # Units cover all but whitespace, which belongs to none.
    unit_starts = [start for start, _ in find_units(text)]
    labelled = labelled[[not text[start].isspace() for start in words[labelled, 0]]]
    units = np.searchsorted(unit_starts, words[labelled, 0], side="right")
    for members in np.split(labelled, np.flatnonzero(np.diff(units)) + 1):
        if len(members) > 1:
            yield members.tolist()


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    while start < end and _is_edge(text[start], _BRACKETS):
        start += 1
    end = _trim_end(text, start, end, _BRACKETS)
    if link := _LINK.match(text, start, end):
        end = _trim_end(text, start, link.end(), _BRACKETS + PUNCTUATION)
    return start, end


def _trim_end(text: str, start: int, end: int, unwanted: str) -> int:
    while start < end and _is_edge(text[end - 1], unwanted):
        end -= 1
    return end


def _is_edge(character: str, unwanted: str) -> bool:
    return character.isspace() or character in unwanted
