import numpy as np
import pytest

from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import BACKENDS, CONFIGS, logits, tiny_model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CONFIGS)
def test_family_matches_transformers(name, backend):
    (ours,) = logits(tiny_model(name), backend, [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model(name)), atol=1e-4)
