"""Packs an adapter's factors, as `LoraFactors` in csrc/kernels/kernels.h lays them out."""

import math
from collections.abc import Iterable

import numpy as np

from shunter.backends.cpu import _native, host
from shunter.backends.cpu.budget import MB
from shunter.errors import LoadError
from shunter.plan import Adapter, Array, DType, Lora, Tensor

_RANKS, _COLUMNS, _PANEL = _native.SHRINK_RANKS, _native.SHRINK_COLUMNS, _native.PANEL_ROWS


def most_bytes(adapter: Adapter) -> int:
    """What it takes if none of its factors is narrowed."""
    loras = filter(None, [*adapter.matrices.values(), adapter.embedding, adapter.head])
    return sum(DType.F32.nbytes(_padded_size(lora)) for lora in loras)


def pack_adapter(
    adapter: Adapter, matrices: Iterable[tuple[Tensor, _native.Matrix]]
) -> _native.Adapter:
    """The factors lie in the order of the `matrices`, which is the order of use."""
    targets = {matrix: adapter.matrices[t] for t, matrix in matrices if t in adapter.matrices}
    dtypes = {lora: _dtype(lora, matrix.quantised) for matrix, lora in targets.items()}
    if adapter.head:
        dtypes[adapter.head] = _dtype(adapter.head, quantised=False)
    if adapter.embedding:
        dtypes[adapter.embedding] = DType.F32
    size = sum(dtype.nbytes(_padded_size(lora)) for lora, dtype in dtypes.items())
    if size > host.free_memory():
        raise LoadError(f"it needs {size // MB} MB, which is more memory than is free")

    memory, used = _native.Memory(size), 0
    packed: dict[Lora | None, _native.Lora] = {}
    for lora, dtype in dtypes.items():
        (a, a_gain), (b, b_gain) = _converted(lora.a, dtype), _converted(lora.b, dtype)
        data = _laid_out(a, b).view(np.uint8)
        memory.view()[used : used + data.size] = data
        shape, scale = (_round_up(len(a), _RANKS), len(b), a.shape[1]), lora.scale * a_gain * b_gain
        packed[lora] = _native.Lora(_native.FORMATS[dtype.name], *shape, scale, memory, used)
        used += data.size
    loras = [(matrix, packed[lora]) for matrix, lora in targets.items()]
    return _native.Adapter(loras, packed.get(adapter.embedding), packed.get(adapter.head))


def _dtype(lora: Lora, quantised: bool) -> DType:
    """Factors keep their values, except beside a product whose input is rounded to 8 bits.

    There float16's 11 bits are plenty, and float32 would add a seventh to what a small model reads.
    """
    stored = lora.a.dtype
    if stored is lora.b.dtype and stored in (DType.F16, DType.BF16):
        return stored
    return DType.F16 if quantised else DType.F32


def _converted(factor: Tensor, dtype: DType) -> tuple[Array, float]:
    """The values, and a power of two to multiply them by. Float16 then never clips."""
    if factor.dtype is dtype:
        return factor.read(), 1
    values = factor.floats()
    exponent = math.frexp(np.abs(values).max())[1] if dtype is DType.F16 else 0
    return np.ldexp(values, -exponent).astype(dtype.storage), math.ldexp(1, exponent)


def _laid_out(a: Array, b: Array) -> Array:
    a, b = _padded(a, _RANKS, _PANEL), _padded(b, _PANEL, _RANKS)
    pieces = a.reshape(len(a) // _RANKS, _RANKS, -1, _COLUMNS).swapaxes(1, 2)
    panels = b.reshape(-1, _PANEL, len(a)).swapaxes(1, 2)
    return np.concatenate([pieces, panels], axis=None)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return np.pad(matrix, [(0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % columns)])


def _padded_size(lora: Lora) -> int:
    (rows, rank), columns = lora.b.shape, lora.a.shape[1]
    return _round_up(rank, _RANKS) * (_round_up(rows, _PANEL) + _round_up(columns, _PANEL))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
