"""The version of Shunter's arithmetic, and the functions that models use in place of NumPy's.

NumPy's and the C library's `exp` and `log` differ in their last bits between releases and
processors. Those of `decimal` are correctly rounded. They take some microseconds for each value,
which suits a model's constants. `csrc/elementary.h` has those for a step.
"""

from decimal import Context, Decimal

import numpy as np

VERSION = 1
"""Raise it with any change to an answer's bits, or to the bytes in which state is kept.

The fingerprint and the keys of the prefix cache on disk follow it. `tests/test_arithmetic.py`
records what it stands for.
"""

_CONTEXT = Context(prec=19, traps=[])  # Infinities and NaN pass through, as they do with floats.

Doubles = np.typing.NDArray[np.float64]


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def exp_each(values: np.typing.ArrayLike) -> Doubles:
    return np.asarray(np.frompyfunc(exp, 1, 1)(np.asarray(values, np.float64)), np.float64)


def log_each(values: np.typing.ArrayLike) -> Doubles:
    return np.asarray(np.frompyfunc(log, 1, 1)(np.asarray(values, np.float64)), np.float64)
