import numpy as np
import pytest

from tests.models.documented import documented_family
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import GEMMA, logits, tiny_gguf, write_model


@pytest.mark.parametrize("converted", [False, True], ids=["safetensors", "gguf"])
def test_the_family_in_the_architecture_page_matches_transformers(converted, tmp_path):
    with documented_family(tmp_path):
        folder = write_model(GEMMA, tmp_path)
        (ours,) = logits(tiny_gguf("gemma") if converted else folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)
