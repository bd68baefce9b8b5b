"""Choices that a flag can make in place of a model's files. Both settings and models know them."""

from enum import StrEnum


class TaskChoice(StrEnum):
    AUTO = "auto"
    """As the model's files say."""
    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


class Pooling(StrEnum):
    """How the hidden states of a text's tokens become one."""

    MEAN = "mean"
    CLS = "cls"
    LAST = "last"
    MAX = "max"
    MEAN_SQRT = "mean-sqrt"
    """Their sum, over the root of their number."""
    WEIGHTED_MEAN = "weighted-mean"
    """The nth token weighs n."""
