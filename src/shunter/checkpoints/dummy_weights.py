"""Random tensors, made as a family asks for them."""

import math
import zlib
from functools import cache

import numpy as np

from shunter.plan import Array, DType, Tensor

_PERIOD = 262_139
"""A prime, so that the rows of a matrix that repeats the noise all differ."""


class DummyWeights:
    """Cuts each weight from noise that repeats, which is as quick as copying it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.tensors: dict[str, Tensor] = {}

    def weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("bias"):
            mean, deviation = 0.0, 0.1
        elif len(shape) == 1 and not name.endswith("weight"):
            mean, deviation = -1.5, 1.0  # A logarithm, such as that of a rate of decay.
        elif len(shape) < 2:
            mean, deviation = 1.0, 0.1
        else:
            mean, deviation = 0.0, shape[-1] ** -0.5
        start = int(self._generator(name).integers(_PERIOD))

        def assemble() -> Array:
            return np.resize(np.roll(_noise(mean, deviation), start), math.prod(shape))

        return self.tensors.setdefault(name, Tensor(name, DType.BF16, shape, (), assemble))

    def table(self, name: str, shape: tuple[int, ...], below: int) -> Tensor:
        """Each row uses every index equally often, and the rows differ in every column."""
        first = self._generator(name).permutation(shape[-1])
        rows = np.arange(math.prod(shape[:-1]))[:, None]
        values = ((first + rows) % below).reshape(shape)
        return self.tensors.setdefault(name, Tensor.of(values, name))

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])


@cache
def _noise(mean: float, deviation: float) -> Array:
    noise = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
    return ((mean + deviation * noise).view(np.uint32) >> 16).astype(np.uint16)
