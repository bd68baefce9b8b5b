"""Vela's heads, in NumPy: they are under 1% of its arithmetic.

Each call sees rows of one sequence only, so its bits cannot depend on what else is being served.
"""

import math

import numpy as np

from shunter.checkpoints import Config, Weights
from shunter.plan import Array


class UnifiedHeads:
    """Cosines between the projections of markers and of text."""

    def __init__(self, config: Config, weights: Weights, width: int) -> None:
        config.only("span_readout", "word")
        terms = {"both": (True, True), "cosine": (True, False), "mlp": (False, True)}
        self._uses_cosine, self._uses_mlp = config.choice("readout", terms, "both")
        self._norm = _LayerNorm(weights / "norm", width)
        self._option, self._question, self._pool, self._word, self._label = (
            _Affine(weights / name, config.count("proj_dim"), width)
            for name in ("w_o", "w_q", "w_p", "w_t", "w_e")
        )
        self._hidden = _Affine(weights / "cls_mlp.0", 2 * width, width)
        self._output = _Affine(weights / "cls_mlp.3", 1, 2 * width)
        self._tau = np.exp(weights.take("log_tau").floats())
        self._span_tau = np.exp(weights.take("log_tau_span").floats())

    def options(self, options: Array, question: Array, pool: Array) -> Array:
        """A logit for each option, given the mean `pool` of the text that the question is about."""
        logits = np.zeros(len(options), np.float32)
        if self._uses_cosine:
            asked = self._option(self._norm(options)) + self._question(self._norm(question))
            logits += _unit(asked) @ _unit(self._pool(self._norm(pool))) / self._tau
        if self._uses_mlp:
            logits += self._output(np.maximum(self._hidden(options), 0))[:, 0]
        return logits

    def spans(self, words: Array, labels: Array) -> Array:
        """Logits as `[word, label]`."""
        words, labels = self._word(self._norm(words)), self._label(self._norm(labels))
        return np.asarray(_unit(words) @ _unit(labels).T / self._span_tau)


class SpanHead:
    def __init__(self, weights: Weights, width: int, size: int, slots: int) -> None:
        self._word_norm = _LayerNorm(weights / "wn", width)
        self._label_norm = _LayerNorm(weights / "ln", width)
        self._slots = weights.take("slot.weight", slots, width).floats()
        self._match = _Match(weights, ("K", "Q", "M", "N", "v"), size, width)
        _Affine(weights / "o", 1, width)  # Stored, but never used.

    def __call__(self, words: Array, labels: Array) -> Array:
        """Logits as `[word, label]`."""
        words = self._word_norm(words)
        words -= words.mean(axis=0)
        slots = np.minimum(np.arange(len(labels)), len(self._slots) - 1)
        labels = self._label_norm(labels) + self._slots[slots]
        if len(labels) > 1:
            labels -= labels.mean(axis=0)
        return self._match(words, labels)


class DecoderHeads:
    def __init__(
        self, config: Config, weights: Weights, width: int, broad: SpanHead | None
    ) -> None:
        head, span = weights / "head", config.section("span_head")
        self._option_norm = _LayerNorm(head / "candidate_norm", width)
        self._query_norm = _LayerNorm(head / "query_norm", width)
        names = ("key", "query", "candidate_mlp", "query_mlp", "scalar")
        self._match = _Match(head, names, config.count("head_dim"), width)
        self.set_bias = weights.take("set_bias").floats()
        self.router = SpanHead(weights / "span2", width, span.count("d"), span.count("slots"))
        self.broad = broad

    def options(self, options: Array, query: Array) -> Array:
        return self._match(self._option_norm(options), self._query_norm(query)[None])[:, 0]


class _Match:
    """K(x) . Q(y) / sqrt(size) + v(gelu(M(x) + N(y))), for every pair of an x and a y."""

    def __init__(self, weights: Weights, names: tuple[str, ...], size: int, width: int) -> None:
        self._k, self._q, self._m, self._n = (
            _Affine(weights / name, size, width, bias=name == names[2]) for name in names[:4]
        )
        self._v = weights.take(f"{names[4]}.weight", 1, size).floats()[0]

    def __call__(self, xs: Array, ys: Array) -> Array:
        logits: Array = self._k(xs) @ self._q(ys).T / math.sqrt(len(self._v))
        mixed = self._m(xs)
        for column, y in enumerate(self._n(ys)):  # All pairs at once could take gigabytes.
            logits[:, column] += _gelu(mixed + y) @ self._v
        return logits


class _Affine:
    def __init__(self, weights: Weights, rows: int, columns: int, bias: bool = True) -> None:
        self._weight = weights.take("weight", rows, columns).floats()
        self._bias = weights.take("bias", rows).floats() if bias else np.float32(0)

    def __call__(self, x: Array) -> Array:
        return np.asarray(x @ self._weight.T + self._bias)


class _LayerNorm:
    def __init__(self, weights: Weights, width: int) -> None:
        self._weight = weights.take("weight", width).floats()
        self._bias = weights.take("bias", width).floats()

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        deviation = np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-5)
        return np.asarray(centred / deviation * self._weight + self._bias)


def _unit(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12))


def _gelu(x: Array) -> Array:
    """NumPy has no erf. Abramowitz and Stegun's 7.1.26 is within 1.5e-7 of it."""
    size = np.abs(x)
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * size)
    series = np.zeros_like(x)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    return np.asarray(np.maximum(x, 0) - 0.5 * size * series * np.exp(-0.5 * x * x))
