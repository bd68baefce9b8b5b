"""Strict loading: every tensor is taken at a stated shape or skipped on purpose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import filter as matching

import numpy as np

from shunter.checkpoints import mxfp4
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.dummy_weights import DummyWeights
from shunter.errors import LoadError
from shunter.plan import DType, Tensor

_INTEGERS = (DType.I32, DType.I64)
_COMPARED_ROWS = 1024


@dataclass(frozen=True, slots=True)
class LoadReport:
    config: Config
    """The one that the model was built from."""
    loaded: tuple[Tensor, ...]
    skipped: tuple[str, ...]
    names: Mapping[str, Tensor]
    """Those that were loaded, as the family calls them."""


@dataclass(frozen=True, slots=True)
class Weights:
    """A checkpoint's tensors under a prefix. `weights / "mlp"` narrows it, as with a path.

    All the views of one checkpoint share the record of what has been taken.
    """

    _stored: dict[str, Tensor]
    _dummy: DummyWeights | None = None
    _prefix: str = ""
    _taken: dict[str, Tensor] = field(default_factory=dict)
    _skipped: set[str] = field(default_factory=set)

    @staticmethod
    def of(checkpoint: Checkpoint) -> Weights:
        return Weights(dict(checkpoint.tensors), checkpoint.dummy_weights)

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        """A dummy checkpoint contains nothing until it is taken."""
        return self._prefix + name in self._stored

    def include(self, tensors: Mapping[str, Tensor]) -> None:
        """Adds the tensors of a further file, under their full names."""
        if repeated := tensors.keys() & self._stored.keys():
            raise LoadError(f"tensor {min(repeated)} is stored twice")
        self._stored.update(tensors)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        """For a dimension that the config leaves out."""
        tensor = self._find(self._prefix + name)
        if len(tensor.shape) != rank:
            raise _misshapen(tensor, f"{rank} dimensions")
        return tensor.shape

    def take(self, name: str, *shape: int) -> Tensor:
        """Real numbers, in whatever type they are stored."""
        name = self._prefix + name
        if self._dummy and name not in self._stored:
            self._stored[name] = self._dummy.weight(name, shape)
        tensor = self._take(name, shape)
        if not (tensor.dtype.floating or tensor.dtype.quantised):
            raise LoadError(f"tensor {tensor.name} holds {tensor.dtype.name}, not real numbers")
        return tensor

    def take_mxfp4_stack(self, name: str, count: int, rows: int, columns: int) -> list[Tensor]:
        """The matrices of a stack that transformers stored as `name_blocks` and `name_scales`."""
        name, shape = self._prefix + name, (count, rows, columns // 32)
        values = self._take(f"{name}_blocks", (*shape, 16))
        scales = self._take(f"{name}_scales", shape)
        if columns % 32 or {values.dtype, scales.dtype} != {DType.U8}:
            raise LoadError(f"tensor {values.name} does not hold whole MXFP4 blocks")
        # Recorded as the one tensor that they encode, so that parameters are counted, not bytes.
        self._taken[values.name] = self._taken[scales.name] = mxfp4.joined(values, scales)
        return [mxfp4.joined(values[index], scales[index]) for index in range(count)]

    def take_table(self, name: str, *shape: int, below: int) -> Tensor:
        """Indices, which are read at once so that one out of range stops the load."""
        name = self._prefix + name
        if self._dummy and name not in self._stored:
            self._stored[name] = self._dummy.table(name, shape, below)
        tensor = self._take_integers(name, shape)
        values = tensor.read()
        if (outside := values[(values < 0) | (values >= below)]).size:
            raise LoadError(f"tensor {tensor.name} holds {outside[0]}, outside 0 to {below - 1}")
        return Tensor.of(values, tensor.name)

    def take_integers(self, name: str, example: Sequence[int]) -> list[int]:
        """As many as the `example` has, which is what a dummy checkpoint or a placeholder gets."""
        name = self._prefix + name
        if self._dummy and name not in self._stored:
            self._stored[name] = self._dummy.tensors[name] = Tensor.of_longs(example, name)
        tensor = self._take_integers(name, (len(example),))
        return list(example if tensor.is_placeholder else tensor.read().tolist())

    def skip(self, *patterns: str) -> None:
        """Lets tensors whose names match go unused."""
        for pattern in patterns:
            self._skipped.update(matching(self._stored, self._prefix + pattern))

    def skip_copy(self, name: str, original: Tensor) -> bool:
        """Lets a tensor go unused if it has the values of `original`. False if it has others."""
        if name in self and not _equal(self._find(self._prefix + name), original):
            return False
        self.skip(name)
        return True

    @property
    def parameter_count(self) -> int:
        """Of all that has been taken so far. Tables are not parameters."""
        taken = set(self._taken.values())
        return sum(tensor.size for tensor in taken if tensor.dtype not in _INTEGERS)

    def finish(self, config: Config) -> LoadReport:
        """Refuses a checkpoint that holds more than was asked of it."""
        unused = sorted(self._stored.keys() - self._taken.keys())
        if unknown := [self._stored[name].name for name in unused if name not in self._skipped]:
            others = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
            raise LoadError(f"tensor {unknown[0]}{others} has no place in this model")
        loaded = tuple(dict.fromkeys(self._taken.values()))
        return LoadReport(config, loaded, tuple(unused), self._taken)

    def _find(self, name: str) -> Tensor:
        if name not in self._stored:
            raise LoadError(f"tensor {name} is missing from the checkpoint")
        return self._stored[name]

    def _take_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._take(name, shape)).dtype not in _INTEGERS:
            raise LoadError(f"tensor {tensor.name} holds {tensor.dtype.name}, not integers")
        return tensor

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._taken[name] = self._find(name)
        if tensor.dtype is DType.UNREADABLE:
            tensor.read()  # It says why.
        if tensor.shape != shape:
            raise _misshapen(tensor, str(list(shape)))
        return tensor


def _misshapen(tensor: Tensor, expected: str) -> LoadError:
    return LoadError(f"tensor {tensor.name} has shape {list(tensor.shape)}; expected {expected}")


def _equal(one: Tensor, other: Tensor) -> bool:
    """It holds only a few rows of each in memory."""
    if one.shape != other.shape:
        return False
    read = Tensor.read if (one.dtype, one.gains) == (other.dtype, other.gains) else Tensor.floats
    count = one.shape[0]
    spans = ((at, min(at + _COMPARED_ROWS, count)) for at in range(0, count, _COMPARED_ROWS))
    return all(np.array_equal(read(one.rows(*span)), read(other.rows(*span))) for span in spans)
