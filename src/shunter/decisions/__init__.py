"""Typed questions about a text, answered by a decision model without generating anything.

query -> prompt format (unified or decoder) -> engine -> heads -> calibration and spans -> answers
"""

from shunter.decisions.decider import Decider
from shunter.decisions.documents import DocumentError, parse_document
from shunter.decisions.rejection import Rejection, TooLong

__all__ = ["Decider", "DocumentError", "Rejection", "TooLong", "parse_document"]
