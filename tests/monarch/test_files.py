"""Reading JLD2 folders, and refusing those that are damaged or unsupported."""

import json
import logging
from contextlib import contextmanager, suppress

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.chat import Tokenizer
from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.jld2_tree import read_parameters
from shunter.errors import LoadError
from shunter.models import build_model
from tests.monarch.checkpoints import FOLDER, NAMES, copy, expected

ORIGINAL = (FOLDER / "tiny-monarch-f16" / "final.jld2").read_bytes()


@contextmanager
def writing(path):
    """An HDF5 file behind Julia's header."""
    with h5py.File(path, "w", userblock_size=512) as file:
        yield file
    with path.open("r+b") as raw:
        raw.write(ORIGINAL[:512])


def named_tuple(file, name, **fields):
    record = np.array(tuple(fields.values()), [(key, h5py.ref_dtype) for key in fields])
    return file.create_dataset(name, data=record)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "final.jld2"


@pytest.mark.parametrize("name", NAMES)
def test_every_array_is_the_one_that_julia_saved(name):
    tensors = read_parameters(FOLDER / name / "final.jld2")
    listed = expected(name)["parameters"]
    assert list(tensors) == [entry["path"] for entry in listed]
    for entry in listed:
        values = tensors[entry["path"]].floats()
        assert list(values.shape) == entry["shape"]
        assert values.ravel()[:3] == pytest.approx(entry["first"], rel=1e-6)
        assert values.sum(dtype=np.float64) == pytest.approx(entry["sum"], abs=1e-6)


def test_the_transformer_sibling_is_refused():
    with pytest.raises(LoadError, match=r'model\.arch is "transformer"'):
        build_model(open_checkpoint(FOLDER / "tiny-transformer"))


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("config.toml", '"monarch"', '"symbiogenesis"', 'arch is "symbiogenesis"'),
        ("config.toml", 'arch = "monarch"', "", 'arch is "transformer"'),
        ("config.toml", "context_length = 36", "context_length = 35", "perfect square"),
        ("config.toml", "n_monarch_heads = 4", "n_monarch_heads = 3", "does not divide"),
        ("config.toml", "n_layers = 2", "n_layers = 1", "block_2.* has no place"),
        ("config.toml", "n_layers = 2", "n_layers = 3", "block_3.* is missing"),
        ("config.toml", "[model]", "[model", "not valid TOML"),
        ("vocab.json", "{", "[", "not valid JSON"),
        ("vocab.json", "{", '{"\\ud800": 1,', "not valid JSON"),
        ("vocab.json", "{", '{"zzz": -1,', "must map tokens to ids"),
    ],
)
def test_a_faulty_document_is_refused_by_name(tmp_path, file, old, new, complaint):
    folder = copy("tiny-monarch", tmp_path)
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(LoadError, match=complaint):
        build_model(open_checkpoint(folder))


@pytest.mark.parametrize("size", [30, 45])
def test_the_embeddings_rows_win_over_the_vocabularys_size(tmp_path, caplog, size):
    folder = copy("tiny-monarch-char", tmp_path)
    characters = [chr(ord("0") + i) for i in range(size)]
    (folder / "vocab.json").write_text(json.dumps(characters))
    checkpoint = open_checkpoint(folder)
    with caplog.at_level(logging.WARNING):
        assert build_model(checkpoint).plan.head.shape[0] == 40
    assert f"vocab.json has {size} tokens" in caplog.text
    tokenizer = Tokenizer(checkpoint.vocabulary())
    assert tokenizer.encode("".join(characters) + "é") == list(range(min(size, 40)))
    assert b"".join(tokenizer.token_pieces[i] for i in range(40)).decode() == "".join(
        characters[:40]
    )


def test_a_cycle_of_references_is_refused(path):
    with writing(path) as file:
        root = named_tuple(file, "parameters", blocks=h5py.Reference())
        inner = named_tuple(file, "inner", back=root.ref)
        root[()] = np.array((inner.ref,), root.dtype)
    with pytest.raises(LoadError, match=r"parameters\.blocks\.back .*cycle"):
        read_parameters(path)


@pytest.mark.parametrize(("fields", "complaint"), [("a", "nested more than"), ("ab", "more than")])
def test_a_small_file_cannot_describe_a_vast_tree(path, monkeypatch, fields, complaint):
    monkeypatch.setattr("shunter.checkpoints.jld2_tree.MAX_NODES", 500)
    with writing(path) as file:
        node = file.create_dataset("leaf", data=np.ones(2, np.float32))
        for level in range(40 // len(fields)):
            node = named_tuple(file, str(level), **dict.fromkeys(fields, node.ref))
        named_tuple(file, "parameters", tree=node.ref)
    with pytest.raises(LoadError, match=complaint):
        read_parameters(path)


def test_a_reference_past_the_end_of_the_file_is_refused(path):
    with writing(path) as file:
        weight = file.create_dataset("weight", data=np.ones(2, np.float32))
        offset = named_tuple(file, "parameters", weight=weight.ref).id.get_offset()
    with path.open("r+b") as raw:
        raw.seek(offset)
        raw.write((1 << 40).to_bytes(8, "little"))
    with pytest.raises(LoadError, match=r"parameters\.weight refers outside the file"):
        read_parameters(path)


@pytest.mark.parametrize(
    ("storage", "complaint"),
    [
        ({"compression": "gzip"}, "is compressed"),
        ({"external": [("neighbour.bin", 0, 32)]}, "is stored outside the file"),
        ({"dtype": "f8"}, "holds float64"),
        ({"shape": (1 << 40,)}, "is larger than the file"),
    ],
)
def test_an_array_that_is_not_plainly_in_the_file_is_refused(path, storage, complaint):
    with writing(path) as file:
        weight = file.create_dataset("weight", **{"shape": (8,), "dtype": "f4", **storage})
        named_tuple(file, "parameters", weight=weight.ref)
    with pytest.raises(LoadError, match=rf"parameters\.weight {complaint}"):
        read_parameters(path)


def test_a_link_to_another_file_is_not_followed(path):
    other = path.with_name("other.jld2")
    other.write_bytes(ORIGINAL)
    with writing(path) as file:
        file["parameters"] = h5py.ExternalLink(str(other), "parameters")
    with pytest.raises(LoadError, match="holds no parameters"):
        read_parameters(path)


@pytest.mark.parametrize("length", [0, 20, 512, 600, len(ORIGINAL) // 2, len(ORIGINAL) - 1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(ORIGINAL[:length])
    with pytest.raises(LoadError, match=r"final\.jld2 is (damaged|not a JLD2 file)"):
        read_parameters(path)


HEADERS = [i for i in range(len(ORIGINAL) // 3) if ORIGINAL.startswith(b"OHDR", i)]


@given(st.sampled_from([512, *HEADERS]), st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_damage_is_a_load_error_or_harmless(tmp_path_factory, header, offset, noise):
    damaged = bytearray(ORIGINAL)
    damaged[header + offset : header + offset + len(noise)] = noise
    path = tmp_path_factory.getbasetemp() / "damaged.jld2"
    path.write_bytes(damaged)
    with suppress(LoadError):
        shapes = [list(tensor.read().shape) for tensor in read_parameters(path).values()]
        assert shapes == [entry["shape"] for entry in expected("tiny-monarch-f16")["parameters"]]
