"""Finds the matrices of a plan that a stored adapter changes.

A plan's matrix can be some rows of a stored one, as where projections are fused. Its LoRA then has
the same rows of B.
"""

import fnmatch
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shunter.checkpoints import Checkpoint, Config, LoadReport
from shunter.checkpoints.adapters import MERGE, StoredAdapter
from shunter.errors import LoadError
from shunter.models.blocks import gguf
from shunter.models.families import declared
from shunter.models.model import Model
from shunter.plan import Adapter, Array, DType, Embed, GatedMlp, Linear, Lora, Plan, Tensor

_NESTING = re.compile(r"^((model|language_model|text_model|transformer|backbone)\.)+")
"""Files and releases of transformers differ in these, above all for models that read images."""
_HEAD = "lm_head"
_ONE_FORMAT = "a GGUF adapter needs a GGUF model, and a PEFT folder needs safetensors"
_TWICE = "it adapts a module twice, under two names"
_COMPARED_ROWS = 1024


class _Part(NamedTuple):
    matrix: Tensor
    outputs: Array
    """Those of the stored matrix that it computes, in its own order."""
    stored_outputs: int


def fit_adapter(
    stored: StoredAdapter, checkpoint: Checkpoint, model: Model, report: LoadReport
) -> Adapter:
    """Each of its tensors is applied, or is shown to change nothing."""
    plan = model.plan
    assert plan.head
    assert isinstance(plan.source, Embed)
    loras, named = _in_common_names(stored, checkpoint, model, report)
    for module, copy in stored.copies.items():
        own = plan.head if _plain(module) == _HEAD else named.get(_plain(module))
        if own not in (plan.head, plan.source.table) or not _is_copy(copy, own):
            raise LoadError(f"tensor {copy.name} replaces weights of the model. {MERGE}")

    parts, digest = _parts(plan), hashlib.sha256()
    matrices: dict[Tensor, Lora] = {}
    embedding = head = None
    for module, lora in sorted(loras.items()):
        a, b = lora.a.floats(), lora.b.floats()
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise LoadError(f"the factors of {module} hold values that are not finite")
        if not (a.any() and b.any()):  # No gradient reached it, as in a tower that saw no image.
            continue
        types = lora.a.dtype.name, lora.b.dtype.name  # They decide what is rounded.
        digest.update(repr((module, lora.scale, a.shape, b.shape, types)).encode())
        digest.update(a.tobytes() + b.tobytes())
        if module == _HEAD:
            head = _with_shape(lora, *plan.head.shape)
        elif (tensor := named.get(module)) is plan.source.table:
            embedding = _with_shape(lora, *plan.source.table.shape[::-1])
        else:
            matrices |= _divided(lora, parts[tensor] if tensor else [])
    return Adapter(matrices, embedding, head, digest.digest())


def _in_common_names(
    stored: StoredAdapter, checkpoint: Checkpoint, model: Model, report: LoadReport
) -> tuple[Mapping[str, Lora], Mapping[str, Tensor]]:
    """The LoRAs and the model's tensors by module, with their rows in the same order."""
    loras = {_plain(module): lora for module, lora in stored.loras.items()}
    if len(loras) < len(stored.loras):
        raise LoadError(_TWICE)
    if stored.architecture:
        _refuse_garbled(loras, stored.architecture)
    base = checkpoint.gguf and checkpoint.gguf.metadata.text("general.architecture")
    if checkpoint.gguf and stored.architecture:
        if stored.architecture != base:
            raise LoadError(f"it was made for a {stored.architecture} model, not a {base}")
        return loras, _by_module(checkpoint.gguf.tensors)
    named = _by_module(report.names)
    if stored.architecture:
        loras = _from_gguf(loras, stored.architecture, model, named)
    if converted := stored.architecture or base:
        for pattern in _conversion(converted).rearranges:
            if changed := fnmatch.filter(loras, pattern):
                raise LoadError(f"llama.cpp's converter rearranges {changed[0]}, so {_ONE_FORMAT}")
    return loras, named


def _refuse_garbled(loras: Mapping[str, Lora], architecture: str) -> None:
    if architecture in declared("GGUF_ADAPTERS"):
        for pattern in _conversion(architecture).garbles:
            if garbled := fnmatch.filter(loras, pattern):
                raise LoadError(
                    f"llama.cpp's converter can get {garbled[0]} of a {architecture} adapter "
                    "wrong, and the file does not show it: serve the adapter's PEFT folder"
                )


def _conversion(architecture: str) -> gguf.Conversion:
    if not (family := declared("GGUF_ADAPTERS").get(architecture)):
        raise LoadError(f"with the architecture {architecture!r}, {_ONE_FORMAT}")
    conversion: gguf.Conversion = family.GGUF_ADAPTERS[architecture]
    return conversion


def _from_gguf(
    loras: Mapping[str, Lora], architecture: str, model: Model, named: Mapping[str, Tensor]
) -> dict[str, Lora]:
    """Undoes llama.cpp's converter, for a model that has not been through it."""
    from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

    conversion, dimensions = _conversion(architecture), Config(model.card.details)
    kinds = {name: kind for kind, name in MODEL_ARCH_NAMES.items()}
    if architecture not in kinds:
        raise LoadError(f"with the architecture {architecture!r}, {_ONE_FORMAT}")
    converter = get_tensor_name_map(kinds[architecture], dimensions.count("num_hidden_layers"))
    modules = {converter.get_name(f"model.{module}"): module for module in named}
    renamed = {modules.get(name, name): lora for name, lora in loras.items()}
    if len(renamed) < len(loras):
        raise LoadError(_TWICE)
    if not conversion.permutes:
        return renamed
    permuted = {f"{module}.b": lora.b for module, lora in renamed.items()}
    restored = gguf.unpermute(permuted, dimensions)
    return {module: replace(lora, b=restored[f"{module}.b"]) for module, lora in renamed.items()}


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_plain(name.removesuffix(".weight")): tensor for name, tensor in tensors.items()}


def _plain(module: str) -> str:
    return _HEAD if module == "output" else _NESTING.sub("", module)  # As GGUF calls it.


def _parts(plan: Plan) -> defaultdict[Tensor, list[_Part]]:
    """The matrices that can be adapted, under each tensor that they were taken from."""
    matrices = [op.weight for op in plan.ops if isinstance(op, Linear)]
    matrices += [each for op in plan.ops if isinstance(op, GatedMlp) for each in op.mlp.matrices]
    parts = defaultdict(list)
    for matrix in matrices:
        for whole, part in _wholes(matrix):
            parts[whole].append(part)
    return parts


def _wholes(matrix: Tensor) -> Iterator[tuple[Tensor, _Part]]:
    tensor, outputs = matrix, np.arange(matrix.shape[0])
    while len(tensor.shape) == 2:
        yield tensor, (part := _Part(matrix, outputs, tensor.shape[0]))
        if tensor.transpose_of:
            yield tensor.transpose_of, part
        if not tensor.rows_of:
            return
        tensor, rows = tensor.rows_of
        outputs = np.asarray(rows)[outputs] if len(tensor.shape) == 2 else outputs


def _divided(lora: Lora, parts: list[_Part]) -> dict[Tensor, Lora]:
    for part in parts:
        _with_shape(lora, part.stored_outputs, part.matrix.shape[1])
    if len({row for part in parts for row in part.outputs.tolist()}) < lora.b.shape[0]:
        raise LoadError(
            f"tensor {lora.b.name} has no place in this model: Shunter adapts a language model's "
            "embedding, head and dense projections, and neither routed experts nor a vision tower"
        )
    return {part.matrix: replace(lora, b=lora.b.take(part.outputs)) for part in parts}


def _with_shape(lora: Lora, rows: int, columns: int) -> Lora:
    if (made_for := [lora.b.shape[0], lora.a.shape[1]]) != [rows, columns]:
        raise LoadError(
            f"tensor {lora.b.name} is for a matrix of {made_for}, and the model's is "
            f"{[rows, columns]}: the adapter was made for another model"
        )
    return lora


def _is_copy(copy: Tensor, own: Tensor | None) -> bool:
    """Whether each row is the model's, but for rounding to 16 bits or the model's quantisation."""
    if not own or copy.shape != own.shape or not copy.dtype.floating:
        return False
    eight_bits = own.dtype in (DType.Q8_0, DType.FP8)
    tolerance = 2**-7 if own.dtype.floating else 2**-4 if eight_bits else 0.5
    for start in range(0, own.shape[0], _COMPARED_ROWS):
        span = start, min(start + _COMPARED_ROWS, own.shape[0])
        theirs, ours = copy.rows(*span).floats(), own.rows(*span).floats()
        error, size = np.square(theirs - ours).sum(1), np.square(theirs).sum(1)
        if not (error <= tolerance**2 * size + 1e-10).all():  # Float16 loses the smallest values.
            return False
    return True
