"""A GGUF file's tensors, named and arranged as their family expects.

This undoes llama.cpp's converter, so that no family is written twice. Quantised values are
only ever moved in whole rows.
"""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import numpy as np

from shunter.checkpoints.config import Config
from shunter.checkpoints.gguf.container import Gguf
from shunter.checkpoints.gguf.settings import Architecture
from shunter.errors import LoadError
from shunter.plan import Array, DType, Floats, Tensor

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
_FUSED = re.compile(r"(blk\.\d+)\.(attn_qkv|attn_qkv_gate|ssm_beta_alpha)\.(\w+)")

# A name is looked up whole, and failing that without its `.weight` or `.bias`.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "{mlp}.{router}",
    "ffn_gate_exps": "{mlp}.experts.gate_proj",
    "ffn_up_exps": "{mlp}.experts.up_proj",
    "ffn_down_exps": "{mlp}.experts.down_proj",
    "ffn_gate_up_exps": "{mlp}.experts.gate_up_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


def read_tensors(file: Gguf, architecture: Architecture, config: Config) -> dict[str, Tensor]:
    layers, head_size = config.count("num_hidden_layers"), config.count("head_dim")
    tensors = {}
    for stored, tensor in _unfused(file, config):
        name = _translate(stored, architecture, layers)
        if name is None or name in tensors:
            raise LoadError(f"{file.files[0]}: tensor {stored} has no place in this model")
        if architecture.pairs_adjacent and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = _pair_halves(tensor, head_size)
        tensors[name] = _restore_hybrid(name, tensor) if architecture.hybrid else tensor
    return tensors


def _unfused(file: Gguf, config: Config) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in file.tensors.items():
        fused = _FUSED.fullmatch(name)
        parts = _parts(file, config, fused[1], fused[2], tensor.shape[0]) if fused else {}
        if fused and min(parts.values(), default=0) > 0:
            for part, rows in zip(parts, pairwise([0, *accumulate(parts.values())]), strict=True):
                yield f"{fused[1]}.{part}.{fused[3]}", tensor.rows(*rows)
        elif name != "rope_freqs.weight":  # It has become part of the config.
            yield name, tensor


def _parts(file: Gguf, config: Config, block: str, stem: str, rows: int) -> dict[str, int]:
    """The projections that a fused tensor holds, and the rows of each."""
    heads = config.count("linear_num_value_heads", 0)
    if stem == "ssm_beta_alpha":
        return {"ssm_beta": rows - heads, "ssm_alpha": heads}
    if stem == "attn_qkv_gate":
        gates = heads * config.count("linear_value_head_dim", 0)
        return {"attn_qkv": rows - gates, "attn_gate": gates}
    if f"{block}.attn_output.weight" not in file.tensors:  # A delta rule's stays whole.
        return {}
    keys = config.count("num_key_value_heads") * config.count("head_dim")
    return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}


def _translate(name: str, architecture: Architecture, layers: int) -> str | None:
    table, prefix = _OUTER, ""
    if block := _BLOCK.fullmatch(name):
        if int(block[1]) >= layers:
            return f"mtp.{name}"
        table, prefix, name = _INNER, f"model.layers.{block[1]}.", block[2]
    stem, dot, suffix = (name, "", "") if block and name in table else name.rpartition(".")
    if stem not in table:
        return None
    return (
        prefix + table[stem].format(mlp=architecture.mlp, router=architecture.router) + dot + suffix
    )


def _pair_halves(tensor: Tensor, head_size: int) -> Tensor:
    """Row 2i + j of each stored head is row i of its half j."""
    rows = tensor.shape[0]
    if head_size % 2 or rows % head_size or (tensor.dtype.quantised and len(tensor.shape) == 1):
        raise LoadError(f"tensor {tensor.name} does not hold whole heads of {head_size} rows")
    return tensor.take(np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel())


def _restore_hybrid(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("A_log"):
        return _computed(tensor, lambda rate: np.log(np.maximum(-rate, 1e-38, dtype=np.float64)))
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return _computed(tensor, lambda weight: weight - 1)
    if name.endswith("conv1d.weight"):
        return tensor.reshaped(tensor.shape[0], 1, *tensor.shape[1:])
    if name.endswith("shared_expert_gate.weight"):
        return tensor.reshaped(1, tensor.size)
    return tensor


def _computed(tensor: Tensor, function: Callable[[Floats], Array]) -> Tensor:
    def assemble(*_: Array) -> Array:
        with np.errstate(invalid="ignore"):  # A stored NaN shows in the logits, like any other.
            return function(tensor.floats()).astype(np.float32)

    return Tensor(tensor.name, DType.F32, tensor.shape, tensor.extents, assemble)
