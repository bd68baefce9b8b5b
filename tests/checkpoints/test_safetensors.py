import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.safetensors import read_safetensors
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import Tensor
from tests.models.reference import PROMPT, transformers_logits
from tests.support.models import edited, logits, tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def test_reads_what_the_library_wrote(tmp_path):
    types = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8)
    stored = {str(dtype): torch.arange(24).reshape(2, 3, 4).to(dtype) for dtype in types}
    stored["scalar"] = torch.tensor(0.5)
    save_file(stored, tmp_path / "file", metadata={"format": "pt"})
    ours = read_safetensors(tmp_path / "file")
    assert ours.keys() == stored.keys()
    for name, values in stored.items():
        np.testing.assert_array_equal(ours[name].floats(), values.float().numpy(), strict=True)


def test_the_library_reads_what_we_wrote(folder):
    theirs = load_file(folder / "model.safetensors")
    for name, tensor in open_checkpoint(folder).tensors.items():
        np.testing.assert_array_equal(tensor.floats(), theirs[name].float().numpy())


@pytest.mark.parametrize("size", [0, 5, 100, 100_000])
def test_truncated_file_is_refused_on_opening(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(LoadError, match=r"model\.safetensors is truncated"):
        open_checkpoint(folder)


def test_tensors_are_found_in_any_order_and_a_gap_between_them_is_refused(tmp_path):
    def read(second_at):
        places = {"a": (second_at, second_at + 2), "empty": (3, 3), "b": (0, 3)}
        entries = {
            name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
            for name, (start, end) in places.items()
        }
        header, data = json.dumps(entries).encode(), bytes(range(second_at + 2))
        (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + data)
        return {name: t.read().tolist() for name, t in read_safetensors(tmp_path / "file").items()}

    assert read(3) == {"a": [3, 4], "empty": [], "b": [0, 1, 2]}
    with pytest.raises(LoadError, match=r"corrupt.* tensor `a`"):
        read(4)


def test_git_lfs_pointer_is_recognised(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match="git lfs pull"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("absent.safetensors", "absent.safetensors is missing"), ("../x", "not a file in its folder")],
)
def test_index_must_name_files_of_its_folder(folder, shard, message):
    index = {"weight_map": {"a": "model.safetensors", "b": shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LoadError, match=message):
        open_checkpoint(folder)


@given(position=st.integers(0, 2200), value=st.binary(min_size=1, max_size=4))
def test_damaged_header_loads_or_is_refused(tmp_path_factory, position, value):
    folder = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("fuzz") / "model")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(position)
        file.write(value)
    try:
        model = build_model(open_checkpoint(folder))
    except LoadError as error:
        assert "\n" not in str(error)
    else:
        assert all(tensor.read().shape == tensor.shape for tensor in model.plan.tensors)


def test_digest_follows_contents_and_not_place(folder):
    (folder / "README.md").write_text("Not part of the model.")
    digests = [open_checkpoint(folder).digest()]
    assert digests == [open_checkpoint(tiny_model("llama")).digest()]
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(data + b" " if name.endswith("json") else data[:-1] + b"\1")
        digests.append(open_checkpoint(folder).digest())
    assert len(set(digests)) == 5


def test_digest_of_a_large_file_sees_any_retrained_tensor(tmp_path):
    def digest(place, first, last):
        values = {"first": np.full(3 << 20, first), "last": np.full(3 << 20, last)}
        tensors = {name: Tensor.of(each) for name, each in values.items()}
        return open_checkpoint(
            edited(tiny_model("llama"), tmp_path / place, None, tensors)
        ).digest()

    assert digest("a", 1, 1) == digest("b", 1, 1)
    assert len({digest("c", 1, 1), digest("d", 2, 1), digest("e", 1, 2)}) == 3


def test_single_file_wins_over_shards_left_beside_it_as_in_transformers(folder, tmp_path):
    stale = edited(folder, tmp_path, tensors={"model.norm.weight": Tensor.of(np.zeros(64))})
    shard = shutil.copy(stale / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(read_safetensors(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (ours,) = logits(folder, "cpu", [PROMPT])
    np.testing.assert_allclose(ours, transformers_logits(folder), atol=1e-4)


def test_adapter_beside_the_weights_is_refused_with_what_to_do(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(LoadError, match=r"adapter_config\.json .* --lora-modules"):
        open_checkpoint(folder)
