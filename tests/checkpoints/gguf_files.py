"""Writes GGUF files with the `gguf` package, independently of our reader."""

import gguf
import numpy as np


def write_gguf(path, architecture, metadata, tensors=(), **options):
    """`tensors` are (name, array, type), where a quantised array holds the blocks' bytes."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        wide = isinstance(value, list) and any(type(n) is int and n >= 2**31 for n in value)
        items = gguf.GGUFValueType.UINT64 if wide else None
        if isinstance(value, np.uint32):  # llama.cpp takes no other type for a size or an id.
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite_gguf(source, path, metadata=None, tensors=(), rename=str, **options):
    """A copy with other metadata, and with tensors added, replaced or renamed. None removes."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items()} | (metadata or {})
    values = {key: value for key, value in values.items() if value is not None}
    own = {key: value for key, value in values.items() if not key.startswith("GGUF.")}
    copied = [(rename(tensor.name), tensor.data, tensor.tensor_type) for tensor in reader.tensors]
    merged = {entry[0]: entry for entry in [*copied, *tensors] if entry[0]}.values()
    return write_gguf(path, own.pop("general.architecture"), own, merged, **options)
