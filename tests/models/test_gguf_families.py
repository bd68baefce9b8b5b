import gguf
import numpy as np
import pytest

from tests.checkpoints.gguf_files import rewrite_gguf
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import BACKENDS, GGUF_FILES, logits, tiny_gguf, tiny_model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("file", GGUF_FILES)
def test_converted_file_matches_transformers_on_its_source(file, backend):
    (ours,) = logits(tiny_gguf(file), backend, [PROMPT])
    source = tiny_model(GGUF_FILES[file][0])
    np.testing.assert_allclose(ours, transformers_logits(source), atol=1e-4)


def test_fused_projections_of_the_delta_rule_match(tmp_path):
    """The converter that made the files cannot fuse these, so their rows are joined here."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tiny_gguf("qwen3.5")).tensors}
    layout = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    fused, kept = [], dict(zip(stored, stored, strict=True))
    for block in (0, 2):
        for whole, stems in layout.items():
            parts = [stored[kept.pop(f"blk.{block}.{stem}.weight")] for stem in stems]
            rows = np.concatenate([part.data for part in parts])
            fused.append((f"blk.{block}.{whole}.weight", rows, parts[0].tensor_type))
    path = rewrite_gguf(tiny_gguf("qwen3.5"), tmp_path / "m.gguf", None, fused, rename=kept.get)

    (ours,) = logits(path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("qwen3.5")), atol=1e-4)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_a_factor_without_a_kind_of_scaling_is_linear(key, tmp_path):
    metadata = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None} | {key: 4.0}
    path = rewrite_gguf(tiny_gguf("llama-yarn"), tmp_path / "m.gguf", metadata)
    (ours,) = logits(path, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(tiny_model("llama-linear")), atol=1e-4)
