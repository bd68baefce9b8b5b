"""A guess that the model cannot compute, on the real back ends."""

from contextlib import closing

import numpy as np
import pytest

from shunter.backends.limits import Limits
from shunter.backends.selection import choose_backend
from shunter.backends.step import NOTHING_TO_DRAW
from shunter.engine import Engine, Request
from shunter.plan import Embed, Plan, Tensor
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Settings
from tests.support.models import BACKENDS

SIZE, POISON = 8, 7
PROMPT = [0, 1, 2, POISON, 0, 1]
"""Once 2 has been drawn, the guess is `POISON`, after which every logit is NaN."""


def answer(backend, successors, draft):
    table = np.eye(SIZE)
    table[POISON] = np.nan
    plan = Plan(Embed(Tensor.of(table)), Tensor.of(np.eye(SIZE)[successors].T))
    limits = Limits(rows=16, sequences=1, context=16, blocks=1, draft=draft)
    chosen = choose_backend(Settings("", backend=BackendChoice(backend)), plan, limits)
    with closing(Engine(plan, chosen.load(plan, limits), limits)) as engine:
        (update,) = engine.complete([Request(PROMPT, 5, Sampling(temperature=0))])
    return update.tokens, update.error


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("draft", [0, 7])
@pytest.mark.parametrize(
    ("after_two", "expected"),
    [(3, ([2, 3, 4, 5, 6], None)), (POISON, ([2, POISON], NOTHING_TO_DRAW))],
    ids=["wrong guess", "right guess"],
)
def test_a_request_fails_only_where_it_would_have_without_guessing(
    backend, draft, after_two, expected
):
    assert answer(backend, [1, 2, after_two, 4, 5, 6, 0, 0], draft) == expected
