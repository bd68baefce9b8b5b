"""The temperatures and thresholds of a package's `calibration.json`, all checked at load."""

import math
from typing import NamedTuple

import numpy as np

from shunter import environment
from shunter.checkpoints import Config
from shunter.decisions.query import Kind, Question
from shunter.settings import no_effect

HALLUCINATION = "unsupported"
NOUL_VARIABLE = "VELA2_NOUL_CALIBRATION"


class BroadHead(NamedTuple):
    temperature: float
    threshold: float


class SparseGate(NamedTuple):
    """Text in which `probe` finds at most `spans` spans is held to `threshold` at least."""

    spans: int
    probe: float
    threshold: float


class Calibration:
    def __init__(self, config: Config, *, adjusts_nouls: bool) -> None:
        temperatures, thresholds = config.section("temperature"), config.section("thresholds")
        self._temperatures = {kind: temperatures.positive(kind.task, 1) for kind in Kind}
        self._thresholds = {key: thresholds.number(key) for key in ("set:*", "span:*")}
        self._thresholds |= {key: thresholds.number(key) for key in thresholds.values}

        self._pii_labels = set(config.list_of(str, "pii_types", []))
        self._pii_anchors = _read_anchors(config.section("pii_length_rule"))
        self.sparse_gate = _read_gate(config.section("pii_sparse_gate"))

        hallucination = config.section("halu_schema").section("labels")
        self.hallucination_description = hallucination.text(
            HALLUCINATION, "a claim not supported by the context"
        )
        broad = config.section("broad_head")
        self.broad = None
        if broad.values:
            self.broad = BroadHead(broad.positive("temperature"), broad.number("threshold"))
        usual = [list(self._pii_labels), list(hallucination.values)]
        self.router_label_sets = [
            set(map(str, labels)) for labels in broad.list_of(list, "router_label_sets", usual)
        ]
        self._noul = _read_noul(config.section("noul_calibration") if adjusts_nouls else Config())

    def temperature(self, question: Question, head: str | None) -> float:
        if self.broad and head == "broad":
            return self.broad.temperature
        return self._temperatures[question.kind]

    def threshold(self, question: Question, head: str | None) -> float | None:
        """None if it depends on the text, as that of personal information does."""
        if question.threshold is not None:
            return question.threshold
        if self.broad and head == "broad":
            return self.broad.threshold
        personal = question.id == "pii" or question.options.keys() <= self._pii_labels
        if question.kind is Kind.SPAN and personal and self._pii_anchors:
            return None
        default = self._thresholds[f"{question.kind}:*"]
        return self._thresholds.get(f"{question.kind}:{question.id}", default)

    def pii_threshold(self, tokens: int) -> float:
        lengths, thresholds = np.log(self._pii_anchors).T
        return math.exp(np.interp(math.log(max(tokens, 1)), lengths, thresholds))

    def adjust_noul(self, p: float) -> float:
        if not self._noul:
            return p
        temperature, bias = self._noul
        p = min(max(p, 1e-12), 1 - 1e-12)
        return 1 / (1 + math.exp(-(math.log(p / (1 - p)) / temperature + bias)))


def _read_anchors(rule: Config) -> list[tuple[float, float]]:
    prefix = f"{rule.prefix}anchors."
    anchors = (Config(each, rule.origin, prefix) for each in rule.list_of(dict, "anchors", []))
    return sorted((each.positive("n_tokens"), each.positive("threshold")) for each in anchors)


def _read_gate(gate: Config) -> SparseGate | None:
    if gate.number("K", -1) < 0:
        return None
    spans = gate.count("K", least=0)
    return SparseGate(spans, gate.number("probe_threshold", 0.5), gate.number("t_sparse"))


def _read_noul(block: Config) -> tuple[float, float] | None:
    setting = environment.raw(NOUL_VARIABLE)
    wanted = block.flag("default", False)
    if setting is not None:
        wanted = setting.strip().lower() in ("1", "true", "yes", "on")
    if wanted and not block.values:
        no_effect(NOUL_VARIABLE, "this model has no noul calibration")
    return (block.positive("T"), block.number("b")) if wanted and block.values else None
