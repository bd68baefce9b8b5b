"""How fast a model could possibly run on this processor."""

from collections.abc import Iterable, Iterator

from shunter.backends.cpu import CpuBackend, _native
from shunter.backends.cpu.formats import Formats
from shunter.plan import Experts, GatedMlp, HeadLinear, Linear, Op, Plan, Tensor

PROBE_BYTES = 512 << 20
"""Several times any cache."""


class Machine:
    """Each figure is the best of three short runs, so that it errs against us."""

    def __init__(self, backend: CpuBackend) -> None:
        self._device = backend.device
        self._memory = _native.Memory(PROBE_BYTES)
        self._memory.touch()

    def bytes_per_second(self) -> float:
        return max(self._device.read_rate(self._memory) for _ in range(3))

    def multiply_adds_per_second(self, quantised: bool) -> float:
        probe = self._device.int8_rate if quantised else self._device.float_rate
        return max(probe() for _ in range(3))


class Demands:
    """What one token asks of the machine, counting weights alone: attention comes on top."""

    def __init__(self, plan: Plan, formats: Formats) -> None:
        read = [*_matrices(plan.ops), *([plan.head] if plan.head else [])]
        self.bytes_per_decoded_token = formats.packed_bytes(*read)
        # A prompt's rows stop at the last operation that mixes them.
        multiplied = list(_matrices(plan.ops[: plan.tail_start]))
        self.multiply_adds_per_prompt_token = sum(matrix.size for matrix in multiplied)
        self.quantised = formats.of(max(multiplied, key=lambda matrix: matrix.size)).integer


def _matrices(ops: Iterable[Op]) -> Iterator[Tensor]:
    for op in ops:
        if isinstance(op, Linear):
            yield op.weight
        elif isinstance(op, HeadLinear):
            yield from op.weights
        elif isinstance(op, GatedMlp):
            yield from op.mlp.matrices
        elif isinstance(op, Experts):
            yield from op.experts[0].matrices * op.route.top_k
