"""LoRA adapters, as changes to the matrices of one plan."""

from collections.abc import Mapping
from dataclasses import dataclass

from shunter.plan.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Lora:
    """Adds `scale * b @ a @ x` to a matrix's product with x. The matrix itself stays as it is."""

    a: Tensor
    """`[rank, in]`"""
    b: Tensor
    """`[out, rank]`"""
    scale: float


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    matrices: Mapping[Tensor, Lora]
    """By the weight of a `Linear`, or a matrix of a `GatedMlp`."""
    embedding: Lora | None
    """Its input is 1 for the token and 0 for all others. A tied head is not changed by it."""
    head: Lora | None
    digest: bytes
    """Equal for two adapters of a plan only if they make the same changes."""
