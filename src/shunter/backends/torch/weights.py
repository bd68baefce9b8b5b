"""Brings a plan's tensors onto a device."""

import logging

import torch

from shunter.backends.base import Progress
from shunter.errors import LoadError
from shunter.plan import DType, Plan, Tensor

log = logging.getLogger(__name__)


class Weights:
    """Matrices are held in `dtype`, and everything else in float32."""

    def __init__(
        self, plan: Plan, dtype: torch.dtype, device: torch.device, progress: Progress | None = None
    ) -> None:
        self.dtype = dtype
        self.device = device
        self._progress = progress
        self._unread = set(plan.tensors)
        self._total = sum(tensor.nbytes for tensor in plan.tensors)
        self._loaded = 0
        self._held: dict[tuple[Tensor, torch.dtype], torch.Tensor] = {}
        if formats := sorted({each.dtype.name for each in plan.tensors if each.dtype.quantised}):
            log.info("Dequantising %s weights to %s", ", ".join(formats), type_name(dtype))

    def matrix(self, tensor: Tensor) -> torch.Tensor:
        return self._hold(tensor, self.dtype)

    def floats(self, tensor: Tensor) -> torch.Tensor:
        return self._hold(tensor, torch.float32)

    def optional(self, tensor: Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else self.floats(tensor)

    def read(self, tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy that is not held here, for a caller that packs it with others."""
        as_stored = not tensor.dtype.quantised and tensor.gains == (1,)
        values = torch.tensor(tensor.read() if as_stored else tensor.floats())
        if as_stored and tensor.dtype is DType.BF16:
            values = values.view(torch.bfloat16)
        if self._progress and tensor in self._unread:
            self._unread.remove(tensor)
            self._loaded += tensor.nbytes
            self._progress(self._loaded, self._total)
        # Narrowed first: a dequantised table in float32 could take gigabytes of the device.
        values = values.reshape(tensor.shape).to(dtype)
        if dtype is torch.float16 and values.isinf().any():
            raise LoadError(f"{tensor.name} does not fit in float16: use --dtype float32")
        return values.to(self.device)

    def _hold(self, tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
        if (tensor, dtype) not in self._held:
            self._held[tensor, dtype] = self.read(tensor, dtype)
        return self._held[tensor, dtype]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
