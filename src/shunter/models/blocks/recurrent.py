"""What the layers that carry a state from token to token have in common."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shunter import arithmetic
from shunter.checkpoints import Weights
from shunter.plan import Op, ShortConv, Tensor


def short_conv(parts: Sequence[Op], weights: Weights, length: int, bias: bool = False) -> list[Op]:
    """One causal convolution, which runs over the columns of all the parts."""
    bounds = [0, *accumulate(part.width for part in parts)]
    columns = bounds[-1]
    taps = weights.take("weight", columns, 1, length).reshaped(columns, length)
    biases = weights.take("bias", columns) if bias else None
    return [
        ShortConv(part, taps.rows(*rows), biases and biases.rows(*rows))
        for part, rows in zip(parts, pairwise(bounds), strict=True)
    ]


def decay_rate(weights: Weights, heads: int) -> Tensor:
    """Each head's A, which is negative."""
    stored = weights.take("A_log", heads)
    return Tensor.of(-arithmetic.exp_each(stored.floats()), stored.name)
