"""The number formats that a loaded model has, which are not always those that were asked for."""

import math
from collections import Counter
from typing import NamedTuple

from shunter.backends.base import Backend
from shunter.plan import DType, Plan
from shunter.settings import Precision, Quantization, Settings


class Precisions(NamedTuple):
    dtype: Precision
    quantization: str
    """As `--quantization` names it or, for weights that were stored quantised, as GGUF does."""


def precisions(backend: Backend, plan: Plan, settings: Settings) -> Precisions:
    stored: Counter[DType] = Counter()
    for tensor in plan.tensors:
        if tensor.dtype.quantised:
            stored[tensor.dtype] += math.prod(tensor.shape)
    if stored:
        return Precisions(backend.dtype, max(stored, key=stored.__getitem__).name.lower())
    return Precisions(
        backend.dtype, settings.quantization if backend.quantizes else Quantization.NONE
    )
