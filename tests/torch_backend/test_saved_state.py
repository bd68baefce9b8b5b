"""State that one program reads as bytes, and another writes elsewhere in its pools."""

from dataclasses import replace

import numpy as np
import pytest

from shunter.backends.selection import count_gpus
from shunter.plan import StateKind
from tests.support.models import BACKENDS
from tests.torch_backend.plans import LIMITS, every_kind, hybrid, monarch, scaled_caches
from tests.torch_backend.steps import sequence

pytestmark = pytest.mark.parametrize("name", BACKENDS)


def places(plan, segment):
    """Of what follows on from 48 tokens. The first block lies behind every window."""
    yield from ((StateKind.FULL, block) for block in segment.blocks[:3])
    if plan.window:
        yield from ((StateKind.WINDOWED, block) for block in segment.window_blocks[1:3])
    yield StateKind.RECURRENT, segment.slot


def rows(program, segment, start, count):
    (outcome,) = program.run([replace(segment, start=start, count=count, outputs=count)]).outcomes
    assert outcome.error is None
    return outcome.rows


@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize(
    "build", [every_kind, hybrid, monarch] + ([] if count_gpus() else [scaled_caches])
)
def test_a_sequence_continued_from_bytes_has_the_same_bits(backend, name, build, dtype, used):
    plan = build()
    first, second = (backend(name, dtype).load(plan, LIMITS) for _ in range(2))
    here, there = sequence(70, slot=0), sequence(70, slot=1)
    if used:
        rows(second, there, 0, 70)
    there.tokens = here.tokens
    rows(first, here, 0, 48)
    saved = [first.read_state(*place) for place in places(plan, here)]
    targets = list(places(plan, there))
    for place, state in zip(targets, saved, strict=True):
        second.write_state(*place, state)
    assert [second.read_state(*place) for place in targets] == saved
    np.testing.assert_array_equal(rows(second, there, 48, 22), rows(first, here, 48, 22))


@pytest.mark.parametrize("kind", StateKind)
def test_bytes_of_the_wrong_size_are_refused(backend, name, kind):
    program = backend(name).load(every_kind(), LIMITS)
    saved = program.read_state(kind, 1)
    for wrong in saved[:-1], bytes(saved) + b"\0":
        with pytest.raises(ValueError, match="wrong size"):
            program.write_state(kind, 1, wrong)
