"""Describes a plan's experts to the native cache, in csrc/streaming/, and keeps their files."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from shunter.backends.cpu import _native
from shunter.backends.cpu.files import Files
from shunter.backends.cpu.formats import Formats
from shunter.backends.cpu.streaming.slots import buffer_count, divide_slots
from shunter.errors import LoadError
from shunter.plan import Experts, Extent, Mlp, Plan, Tensor
from shunter.settings import Streaming

log = logging.getLogger(__name__)


class ExpertCache:
    def __init__(self, plan: Plan, formats: Formats, cache_bytes: int, settings: Streaming) -> None:
        layers = self._layers = plan.expert_layers
        shares = divide_slots(layers, formats, cache_bytes)
        pool_of = {expert: pool for pool, share in enumerate(shares) for expert in share.experts}
        extents = (extent for op in layers for tensor in op.tensors for extent in tensor.extents)
        self.files = Files(extents, settings.direct)
        with ExitStack() as on_failure:
            on_failure.callback(self.files.close)
            self.native = _native.ExpertCache(
                [share.pool(formats, layers) for share in shares],
                [self._layer(op, pool_of) for op in layers],
                buffer_count(layers, cache_bytes),
                settings.io_threads,
            )
            on_failure.pop_all()

    def log_failures(self) -> None:
        for layer, expert, reason in self.native.take_failures():
            name = self._layers[layer].experts[expert].down.name
            log.error("The expert of %s could not be read: %s", name, reason)

    def close(self) -> None:
        self.native.close()
        self.files.close()

    def _layer(self, op: Experts, pool_of: Mapping[Mlp, int]) -> _native.StoredLayer:
        stored = [[*map(self._matrix, expert.matrices)] for expert in op.experts]
        return _native.StoredLayer([pool_of[expert] for expert in op.experts], stored)

    def _matrix(self, tensor: Tensor) -> _native.StoredMatrix:
        if not (stored := tensor.arrangement):
            raise LoadError(f"{tensor.name} cannot be streamed, as it is in no file")
        scales = None
        if grid := stored.scales:
            tile = grid.rows, grid.columns, grid.first_row
            kind = _native.ScaleType[grid.dtype.name]
            scales = _native.StoredScales(self._extent(tensor.extents[1]), kind, *tile)
        (gain,) = tensor.gains
        values = _native.FORMATS[tensor.dtype.name], gain, self._extent(tensor.extents[0])
        rows = stored.transposed, stored.first_row, stored.row_step
        return _native.StoredMatrix(*values, *rows, scales)

    def _extent(self, extent: Extent) -> _native.Extent:
        return _native.Extent(self.files.descriptor(extent.path), extent.offset, extent.size)
