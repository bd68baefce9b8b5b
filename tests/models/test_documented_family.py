import re
from pathlib import Path

import numpy as np

from shunter.models import families
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import CONFIGS, logits, write_model

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_family_in_the_architecture_page_matches_transformers(tmp_path, monkeypatch):
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    monkeypatch.setattr(families, "_builders", lambda: [("gemma", example["build"])])
    gemma = {"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "head_dim": 32}
    folder = write_model(CONFIGS["llama"] | gemma | {"hidden_act": "gelu_pytorch_tanh"}, tmp_path)

    (ours,) = logits(folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)
