import re
from pathlib import Path

import numpy as np

from shunter import models
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import CONFIGS, logits, write_model

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_family_in_the_architecture_page_matches_transformers(tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    assert source.count("\n") < 100
    (tmp_path / "gemma.py").write_text(source)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    gemma = {"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "head_dim": 32}
    folder = write_model(CONFIGS["llama"] | gemma | {"hidden_act": "gelu_pytorch_tanh"}, tmp_path)

    (ours,) = logits(folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)
