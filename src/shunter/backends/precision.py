"""The number formats that a loaded model has, which are not always those that were asked for."""

import math
from collections import Counter
from typing import NamedTuple

from shunter.backends.base import Backend
from shunter.backends.choice import count_gpus
from shunter.backends.cpu import CpuBackend
from shunter.plan import DType, Plan
from shunter.settings import Precision, Quantization, Settings


class Precisions(NamedTuple):
    dtype: Precision
    """Never `AUTO`."""
    quantization: str
    """As `--quantization` names it or, for weights that were stored quantised, as GGUF does."""


def precisions(backend: Backend, plan: Plan, settings: Settings) -> Precisions:
    native = isinstance(backend, CpuBackend)
    dtype = settings.dtype
    if not native and count_gpus():
        dtype = Precision.BFLOAT16 if dtype is Precision.AUTO else dtype
    elif dtype is not Precision.FLOAT32:
        dtype = Precision.FLOAT16

    stored: Counter[DType] = Counter()
    for tensor in plan.tensors:
        if tensor.dtype.quantised:
            stored[tensor.dtype] += math.prod(tensor.shape)
    if stored:
        return Precisions(dtype, max(stored, key=stored.__getitem__).name.lower())
    return Precisions(dtype, settings.quantization if native else Quantization.NONE)
