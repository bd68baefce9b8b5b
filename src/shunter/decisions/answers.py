"""From logits to the reply. Its key order is part of the API."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shunter.decisions.calibration import Calibration
from shunter.decisions.parts import StatePart, StateParts
from shunter.decisions.prompt_format import Scores
from shunter.decisions.query import Kind, Question
from shunter.decisions.spans import clip_spans, decode_spans
from shunter.plan import Array

UNSCORED = -30.0
"""The logit of a word that no window had room for."""


class Reply:
    def __init__(self, calibration: Calibration, parts: StateParts) -> None:
        self._calibration = calibration
        self._parts = parts
        self._answers: dict[str, Any] = {}
        self._extras: dict[str, dict[str, Any]] = {
            key: {} for key in ("spans", "span_heads", "sets", "thresholds")
        }

    def add(self, question: Question, windows: Sequence[Scores], head: str | None) -> None:
        """Answers a question from what each window that held it made of it."""
        temperature = self._calibration.temperature(question, head)
        if question.kind is Kind.SPAN:
            part = self._parts[question.targets[0]]
            logits = _word_logits(windows, len(part.words), len(question.options))
            self._add_spans(question, part, _sigmoid(logits / temperature), head)
            return
        logits = np.array([window.logits for window in windows], np.float64) / temperature
        if question.kind is Kind.SET:
            self._add_set(question, _sigmoid(logits.max(axis=0)))
            return
        p = _softmax(logits.mean(axis=0))
        if question.kind is Kind.NOUL:
            self._answers[question.id] = _noul(self._calibration.adjust_noul(p[1]))
        else:
            answer = _choice if question.kind is Kind.CHOICE else _score
            self._answers[question.id] = answer(question, p)

    def finish(self, model: str, input_tokens: int) -> dict[str, Any]:
        usage = {"input_tokens": input_tokens, "output_tokens": 0}
        extras = {key: entries for key, entries in self._extras.items() if entries}
        return {"model": model, "answers": self._answers, "usage": usage, **extras}

    def _add_set(self, question: Question, p: Array) -> None:
        threshold = self._calibration.threshold(question, None)
        probabilities = dict(zip(question.options, p.tolist(), strict=True))
        selected = [name for name, value in probabilities.items() if value > threshold]
        self._answers |= {question.view(name): _noul(v) for name, v in probabilities.items()}
        self._extras["sets"][question.id] = {"selected": selected, "probabilities": probabilities}
        self._extras["thresholds"][question.id] = threshold

    def _add_spans(self, question: Question, part: StatePart, p: Array, head: str | None) -> None:
        p = p.astype(np.float32).astype(np.float64)
        threshold = self._calibration.threshold(question, head)
        if threshold is None:
            threshold = self._pii_threshold(part, p)
        spans = decode_spans(part.text, part.words, p, threshold)
        low = 0
        if question.field:
            _, low, high = question.field
            spans = list(clip_spans(part.text, spans, low, high))
            p = p[(part.words[:, 0] >= low) & (part.words[:, 1] <= high)]

        labels = list(question.options)
        self._answers[question.id] = _noul(p.max(initial=0))
        self._extras["spans"][question.id] = [
            {
                "label": labels[span.label],
                "start": span.start - low,
                "end": span.end - low,
                "text": part.text[span.start : span.end],
                "probability": span.probability,
            }
            for span in spans
        ]
        self._extras["thresholds"][question.id] = threshold
        if head:
            self._extras["span_heads"][question.id] = head

    def _pii_threshold(self, part: StatePart, p: Array) -> float:
        """It falls as text grows, unless a stricter look finds little personal information."""
        threshold = self._calibration.pii_threshold(len(part.tokens))
        gate = self._calibration.sparse_gate
        if not (gate and threshold < gate.threshold and len(p)):
            return threshold
        sparse = len(decode_spans(part.text, part.words, p, gate.probe)) <= gate.spans
        return gate.threshold if sparse else threshold


def _word_logits(windows: Sequence[Scores], words: int, labels: int) -> Array:
    totals, counts = np.zeros((words, labels)), np.zeros((words, 1))
    for window in windows:
        totals[window.words] += window.logits
        counts[window.words] += 1
    return np.where(counts > 0, totals / np.maximum(counts, 1), UNSCORED)


def _noul(p: float) -> dict[str, Any]:
    return {"type": "noul", "noul": float(p)}


def _choice(question: Question, p: Array) -> dict[str, Any]:
    names, (second, first) = list(question.options), np.sort(p)[-2:]
    return {
        "type": "choice",
        "choice": names[p.argmax()],
        "confidence": float(first - second),
        "probabilities": dict(zip(names, p.tolist(), strict=True)),
    }


def _score(question: Question, p: Array) -> dict[str, Any]:
    """Confidence compares the variance with that of a uniform guess."""
    levels = np.arange(len(p))
    mean = (levels * p).sum()
    variance = (p * (levels - mean) ** 2).sum()
    return {
        "type": "score",
        "score": float(mean),
        "confidence": float(np.clip(1 - variance / levels.var(), 0, 1)),
        "legend": {str(index): level for index, level in enumerate(question.levels)},
        "probabilities": {str(index): value for index, value in enumerate(p.tolist())},
    }


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
