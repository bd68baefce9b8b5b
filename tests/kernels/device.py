"""Runs small plans on one instruction set."""

import os
from array import array
from unittest import mock

import numpy as np
import pytest

from shunter.backends.cpu import CpuBackend, _native
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE, Embeddings, Readout, Segment
from shunter.plan import Tensor
from shunter.settings import Settings

every_instruction_set = pytest.mark.parametrize("instruction_set", _native.instruction_sets())


def backend(instruction_set, **settings):
    with mock.patch.dict(os.environ, SHUNTER_ISA=instruction_set):
        return CpuBackend(Settings("", **settings))


def stored(data, dtype, shape):
    return Tensor("weights", dtype, shape, (), lambda: data)


def apply(instruction_set, plan, rows, **settings):
    """The hidden states of one sequence, whose blocks lie in reverse order."""
    count, blocks = len(rows), array("i", reversed(range(len(rows) // BLOCK_SIZE + 1)))
    program = backend(instruction_set, **settings).load(plan, Limits(count, 1, count, len(blocks)))
    segment = Segment(
        array("i"), 0, count, count, blocks, readout=Readout.HIDDEN, window_blocks=blocks
    )
    segment.embeddings = [Embeddings(0, np.ascontiguousarray(rows, np.float32))]
    return program.run([segment]).outcomes[0].rows
