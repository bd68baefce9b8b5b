"""What cannot be served is refused from a config or a header, with the real load's message."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from safetensors.numpy import save

from shunter import LLM
from shunter.checkpoints.locations import find_model
from shunter.checkpoints.remote_file import RemoteFile
from shunter.errors import LoadError
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.encoders import tiny_encoder
from tests.support.models import tiny_gguf, tiny_model

EMBEDDING = "model.embed_tokens.weight"
EXTRA = ("extra.weight", np.zeros(1 << 20, np.float32), GGMLQuantizationType.F32)


def refusal(name):
    with pytest.raises(LoadError) as caught:
        LLM(name)
    return str(caught.value)


def publish(hub, **settings):
    hub.publish("owner/model", tiny_model("llama"))
    files = hub.repositories["owner/model"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | settings).encode()
    return files


def test_unsupported_family_costs_a_config(hub):
    publish(hub, model_type="bloom", architectures=["BloomForCausalLM"])
    message = refusal("owner/model")
    assert "model_type is 'bloom'; Shunter supports only" in message and "qwen3_moe" in message
    assert hub.downloads == {"config.json"} and not hub.ranged


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "Serve the model that this was quant"),
        ({"quantization_config": {"quant_method": "gptq"}}, 'quant_method is "gptq"'),
        ({"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ({"num_hidden_layers": 1}, "has no place in this model"),
    ],
)
def test_unsupported_config_costs_no_weights(hub, settings, complaint):
    publish(hub, **settings)
    assert complaint in refusal("owner/model")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": b"x"}, "pytorch_model.bin is a pickle"),
        ({"model.safetensors": None}, "owner/model has no model.safetensors"),
        ({"model.safetensors": save({EMBEDDING: np.zeros(1, np.uint32)})}, "type 'U32'"),
        ({"model.safetensors": b"<html>Not found</html>"}, "is not a safetensors file"),
        ({"model.safetensors": b"\2" + bytes(7) + b"[]"}, "is not a safetensors file"),
        ({"tokenizer.json": None}, "tokenizer.json"),
        ({"tokenizer.json": b"{}"}, "is not a valid tokenizer"),
        ({"adapter_config.json": b"{}"}, "describes an adapter"),
        ({"adapter_config.json": b"{}", "config.json": None}, "describes an adapter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_files_cost_no_weights(hub, changes, complaint):
    files = publish(hub) | changes
    hub.repositories["owner/model"] = {name: data for name, data in files.items() if data}
    assert complaint in refusal("owner/model")
    assert not hub.downloads & {"model.safetensors", "pytorch_model.bin"}


def test_mlx_model_is_named_as_such(hub):
    settings = {"group_size": 64, "bits": 4}
    files = publish(hub, quantization=settings, quantization_config=settings)
    packed = {EMBEDDING: np.zeros(8, np.uint32), "model.embed_tokens.scales": np.ones(1, "f2")}
    files["model.safetensors"] = save(packed)
    assert refusal("owner/model").startswith("owner/model is quantised for MLX. Serve the model")
    assert "model.safetensors" not in hub.downloads


def test_repository_that_gains_safetensors_is_not_held_to_the_refused_commit(hub):
    files = publish(hub)
    files["pytorch_model.bin"] = weights = files.pop("model.safetensors")
    assert "is a pickle" in refusal("owner/model")
    hub.commit()
    files["model.safetensors"] = weights
    LLM("owner/model", threads=1).close()
    assert "model.safetensors" in hub.downloads


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ({"general.architecture": "bloom"}, 'architecture is "bloom"; Shunter supports only'),
        ({"general.type": "adapter"}, "owner/m/m-Q8_0.gguf is an adapter"),
        ({"general.type": "imatrix"}, "is an importance matrix"),
        ({"qwen3.attention.causal": False}, "attention.causal is false"),
        ({}, "tensor extra.weight has no place"),
    ],
)
def test_unsupported_gguf_costs_a_header(hub, tmp_path, metadata, complaint):
    long = {"general.description": "x" * 600_000}  # It takes several ranges, as vocabularies do.
    path = rewrite_gguf(tiny_gguf("qwen3"), tmp_path / "m.gguf", metadata | long, [EXTRA])
    hub.repositories["owner/m"] = {"m-Q8_0.gguf": path.read_bytes()}
    assert complaint in refusal("owner/m")
    assert not hub.downloads and hub.ranged.total() < 1_300_000 < path.stat().st_size / 3
    assert not (tmp_path / "cache").exists()


def test_unsupported_tokenizer_costs_a_header(hub, tmp_path):
    """This model's load needs a tensor's values, which must not end the checks."""
    metadata = {"tokenizer.ggml.pre": "unheard-of"}
    path = rewrite_gguf(tiny_gguf("llama-llama3"), tmp_path / "m.gguf", metadata)
    hub.repositories["owner/m"] = {"m.gguf": path.read_bytes()}
    assert "unheard-of" in refusal("owner/m")
    assert not hub.downloads


@pytest.mark.parametrize("file", ["llama-llama3", "qwen3.5-moe-fused", "gpt-oss", "mixtral"])
def test_supported_gguf_passes(hub, file):
    hub.repositories["owner/m"] = {"m.gguf": tiny_gguf(file).read_bytes()}
    LLM("owner/m", threads=1).close()
    assert hub.ranged.keys() == hub.downloads == {"m.gguf"}


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gpt-oss"])
def test_supported_folder_passes(hub, family):
    hub.publish("owner/model", tiny_model(family))
    LLM("owner/model", threads=1).close()
    assert "model.safetensors" in hub.ranged.keys() & hub.downloads


def test_an_embedders_modules_are_checked_and_fetched_from_their_folders(hub):
    folder = tiny_encoder("bert-dense")
    paths = (path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    unread = dict.fromkeys(["2_Dense/pytorch_model.bin", "onnx/config.json"], b"{}")
    hub.repositories["owner/model"] = files | unread
    with LLM("owner/model") as fetched, LLM(folder) as local:
        assert np.array_equal(fetched.embed("the sea"), local.embed("the sea"))
    assert "2_Dense/model.safetensors" in hub.ranged
    assert hub.downloads == files.keys()


def test_mirror_that_sends_no_ranges_is_cut_off_after_the_header(hub, tmp_path):
    long = {"general.description": "x" * 600_000}
    path = rewrite_gguf(tiny_gguf("qwen3"), tmp_path / "m.gguf", long, [EXTRA])
    hub.repositories["owner/m"] = {"m.gguf": path.read_bytes()}
    publish(hub, num_hidden_layers=1)
    hub.honours_ranges = False
    for name in ("owner/m", "owner/model"):
        assert refusal(name).endswith("no place in this model (no weights were downloaded)")
    snapshot = find_model("owner/m").snapshot
    file = RemoteFile(snapshot, snapshot.folder / "m.gguf")
    assert (len(file), file[:4]) == (path.stat().st_size, b"GGUF")
    assert len(file._start) < len(file) / 4


def test_gated_gguf_says_so(hub):
    hub.repositories["owner/gated"] = {"m.gguf": b"x"}
    assert refusal("owner/gated").startswith("owner/gated is gated")
