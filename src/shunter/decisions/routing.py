"""The decoder has two span heads: `router` for the tasks it was tuned on, `broad` for the rest."""

import re

from shunter.decisions.calibration import HALLUCINATION, Calibration
from shunter.decisions.query import Question

_ROUTER_IDS = {"pii", "halu", "toxic"}
_PII_LABELS = {
    *("AGE", "CREDIT_CARD", "DATE_TIME", "DOMAIN_NAME", "EMAIL_ADDRESS", "GPE", "IBAN_CODE"),
    *("IP_ADDRESS", "NRP", "ORGANIZATION", "PERSON", "PHONE_NUMBER", "STREET_ADDRESS", "TITLE"),
    *("US_DRIVER_LICENSE", "US_SSN", "ZIP_CODE"),
}
_HALLUCINATION_ALIASES = {
    *(HALLUCINATION, "unsupportedclaim", "unsupportedspan", "notsupported"),
    *("hallucinated", "hallucination", "hallucinatedspan", "fabricated", "fabrication"),
}


def choose_head(question: Question, calibration: Calibration) -> str:
    labels = set(question.options)
    familiar = (
        question.id in _ROUTER_IDS
        or labels in calibration.router_label_sets
        or labels <= _PII_LABELS
        or means_hallucination(question)
    )
    return question.head or ("router" if familiar else "broad")


def means_hallucination(question: Question) -> bool:
    first, *others = question.options
    return not others and re.sub(r"[\s_-]", "", first.lower()) in _HALLUCINATION_ALIASES
