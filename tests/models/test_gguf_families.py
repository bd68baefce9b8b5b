import numpy as np
import pytest

from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import BACKENDS, GGUF_FILES, logits, tiny_gguf, tiny_model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("file", GGUF_FILES)
def test_converted_file_matches_transformers_on_its_source(file, backend):
    (ours,) = logits(tiny_gguf(file), backend, [PROMPT])
    source = tiny_model(GGUF_FILES[file][0])
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)
