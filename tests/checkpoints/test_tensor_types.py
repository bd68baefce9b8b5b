"""Each GGUF type, from the file to a product, against the `gguf` package's dequantisation."""

import hashlib

import gguf
import numpy as np
import pytest

from shunter.backends.limits import Limits
from shunter.backends.selection import choose_backend
from shunter.checkpoints import open_checkpoint
from shunter.checkpoints.gguf_file import read_gguf
from shunter.errors import LoadError
from shunter.models import build_model
from shunter.plan import DType, Input, Linear, Plan
from shunter.settings import BackendChoice, Precision, Settings, Streaming
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.blocks import GGUF_TYPES, dequantised, extreme_blocks
from tests.support.models import BACKENDS, GGUF_FILES, logits, tiny_gguf

Type = gguf.GGMLQuantizationType
COLUMNS = 512


def extreme_floats(name):
    scales = np.array([0.01, -1, 0, 6e-8, 65504, -65504])
    values = np.random.default_rng(0).uniform(-1, 1, (len(scales), COLUMNS)) * scales[:, None]
    return gguf.quantize(values.astype(np.float32), Type[name])


def write_raw(path, data, shape, kind):
    """The package's writer takes the number of any type, if it need not work out the shape."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor_info("w", shape, np.dtype(np.float32), data.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_tensor_data(data)
    writer.close()
    return path


def test_every_type_that_llama_cpp_writes_for_weights_is_read():
    never_weights = {"I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K"}
    assert {kind.name for kind in Type} - never_weights <= set(DType.__members__)


@pytest.mark.parametrize(
    ("name", "digest"), [("Q1_0", "448bd38773360f87"), ("Q2_0", "abc8112b4754b04e")]
)
def test_types_that_the_package_cannot_read_are_read_as_llama_cpp_does(name, digest):
    """The digests are of what its `dequantize_row` functions make of these bytes."""
    blocks = np.arange(72, dtype=np.uint8) * 37
    blocks[1::18] = 0x3C
    assert hashlib.sha256(DType[name].floats(blocks)).hexdigest().startswith(digest)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *(dtype.name for dtype in GGUF_TYPES)])
def test_product_uses_exactly_the_stored_values(name, backend, tmp_path):
    dtype = DType[name]
    data = extreme_blocks(dtype, COLUMNS) if dtype.quantised else extreme_floats(name)
    kind = 42 if dtype is DType.Q2_0 else Type[name]
    path = write_raw(tmp_path / "m.gguf", data, (len(data), COLUMNS), kind)
    weight = dequantised(data, dtype).astype(np.float64)
    # These survive rounding to 8 bits. The first read out each weight; the rest sum
    # products of the largest codes.
    patterns = [[1, 0], [0, -1], [1, -1], [-1, 1]]
    rows = np.vstack([np.eye(COLUMNS), np.tile(patterns, COLUMNS // 2)]).astype(np.float32)

    plan = Plan(Linear(Input(COLUMNS), read_gguf(path).tensors["w"]))
    settings = Settings("", backend=BackendChoice(backend), dtype=Precision.FLOAT32)
    chosen = choose_backend(settings, plan, Limits(len(rows), 1, len(rows)))
    product = chosen.load_function(plan, len(rows))(rows, [len(rows)])

    size = np.outer(abs(rows).sum(1), abs(weight).max(1))
    assert (abs(product - rows @ weight.T) <= 2e-6 * size + 1e-36).all()


@pytest.mark.parametrize("file", GGUF_FILES)
def test_quantised_rows_are_rearranged_like_float_ones(file, tmp_path):
    quantised, restored = [], []
    for tensor in gguf.GGUFReader(tiny_gguf(file)).tensors:
        if tensor.tensor_type == Type.BF16 and tensor.shape[0] % 32 == 0:
            blocks = gguf.quantize(gguf.dequantize(tensor.data, Type.BF16), Type.Q5_1)
            quantised.append((tensor.name, blocks, Type.Q5_1))
            restored.append((tensor.name, gguf.dequantize(blocks, Type.Q5_1), Type.F32))
    ours, expected = (
        build_model(open_checkpoint(rewrite_gguf(tiny_gguf(file), tmp_path / name, None, tensors)))
        for name, tensors in [("quantised.gguf", quantised), ("restored.gguf", restored)]
    )
    assert ours.plan.head.dtype is DType.Q5_1
    for one, other in zip(ours.plan.tensors, expected.plan.tensors, strict=True):
        np.testing.assert_array_equal(one.floats(), other.floats())


@pytest.mark.parametrize(("kind", "named"), [(Type.Q8_K, "type Q8_K"), (144, "type number 144")])
def test_a_type_is_refused_by_name_only_when_it_is_read(kind, named, tmp_path):
    path = write_raw(tmp_path / "m.gguf", np.zeros(292, np.uint8), (1, 256), kind)
    tensor = read_gguf(path).tensors["w"]
    with pytest.raises(LoadError, match=f"tensor w has .*{named}"):
        tensor.floats()


def test_a_skipped_tensor_may_have_any_type(tmp_path):
    def load(name):
        odd = (name, np.zeros((64, 64), np.int16), Type.I16)
        metadata = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
        path = rewrite_gguf(tiny_gguf("qwen3.5"), tmp_path / f"{name}.gguf", metadata, [odd])
        return build_model(open_checkpoint(path))

    assert load("blk.3.nextn.eh_proj.weight").plan.head
    with pytest.raises(LoadError, match=r"blk\.0\.ffn_up\.weight has the unsupported type I16"):
        load("blk.0.ffn_up.weight")


@pytest.mark.parametrize(("backend", "streamed"), [("cpu", False), ("cpu", True), ("torch", False)])
def test_scales_beside_a_matrix_or_a_stack_multiply_it(backend, streamed, tmp_path):
    """As llama.cpp's converter writes them for NVFP4. Powers of two change no other bit."""
    source, scaled, plain = tiny_gguf("qwen3.5-moe-fused"), [], []
    for tensor in gguf.GGUFReader(source).tensors:
        if tensor.tensor_type == Type.BF16 and tensor.name.startswith("blk."):
            values = gguf.dequantize(tensor.data, Type.BF16)
            gains = np.float32([4, 0.5, 2, 8] if values.ndim == 3 else [4])
            stored = values / gains.reshape(-1, *[1] * (values.ndim - 1))
            stem = tensor.name.removesuffix("weight")
            plain.append((tensor.name, gguf.quantize(values, Type.Q8_0), Type.Q8_0))
            scaled.append((tensor.name, gguf.quantize(stored, Type.Q8_0), Type.Q8_0))
            scaled += [(stem + name, gains, Type.F32) for name in ("scale", "input_scale")]
    streaming = Streaming(forced=streamed, cache_mb=0 if streamed else None)
    ours, expected = (
        logits(path, backend, [range(3, 23)], streaming=streaming)
        for name, tensors in [("scaled.gguf", scaled), ("plain.gguf", plain)]
        for path in [rewrite_gguf(source, tmp_path / name, None, tensors)]
    )
    np.testing.assert_array_equal(ours, expected)
