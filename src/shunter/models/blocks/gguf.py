"""What families share in undoing llama.cpp's converter, so that no model is written twice.

A family's `from_gguf` gives back the config and the tensors that its `build` knows from
transformers. Quantised values are only ever moved in whole rows.
"""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Config, Gguf
from shunter.errors import LoadError
from shunter.models.blocks import ollama
from shunter.models.blocks.decoder import MAX_LAYERS
from shunter.plan import Array, DType, Floats, Tensor

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
Restored = tuple[Config, Tensors]
Edits = Mapping[str, Callable[[Tensor], Tensor]]


class Conversion(NamedTuple):
    """What the converter does to matrices, and so to an adapter's, besides renaming them.

    An adapter and a model of different formats fit only if the family says, in `GGUF_ADAPTERS`.
    """

    permutes: bool = False
    """As `unpermute` undoes."""
    rearranges: tuple[str, ...] = ()
    """Patterns for the modules that stay as the converter has reordered or split them."""
    garbles: tuple[str, ...] = ()
    """Patterns, in GGUF's names, for the modules whose factors it can get wrong without a trace."""


# GGUF's names within a layer, to those of transformers.
ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
}
MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
LLAMA_LAYER = ATTENTION | MLP | {"ffn_norm": "post_attention_layernorm"}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}

# GGUF's keys under the architecture's name, to those of `config.json`.
_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
}
_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# A file can store each of these once, or as an array with an entry for each block.
_PER_LAYER_KEYS = (
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "expert_used_count",
    "expert_feed_forward_length",
)


def decoder_config(file: Gguf, model_type: str, keys: Mapping[str, str] = {}) -> Config:
    """The usual metadata and the family's own `keys`, under the names of `config.json`.

    Values stay as stored, for `build` to take or refuse, except that a per-layer array of equal
    entries becomes one value. A key that would change the output is refused unless the family
    maps it.
    """
    own = file.hyperparameters
    for key in _PER_LAYER_KEYS:
        if len(values := set(per_layer(own, key))) == 1:
            own = own.updated(**{key: values.pop()})
    keys = {**_KEYS, **(_EXPERT_KEYS if has_experts(file) else {}), **keys}
    if "token_embd.weight" not in file.tensors:
        raise LoadError(f"tensor token_embd.weight is missing from {file.files[0]}")
    head_size = own.count("attention.key_length", 0) or max(
        own.count("embedding_length") // own.count("attention.head_count"), 1
    )
    columns, rope = own.count("rope.dimension_count", head_size), _rope(file, head_size)
    # Keys that change the output, and the values that do not.
    neutral: dict[str, list[object]] = {
        "attention.causal": [True],
        "attention.key_length_swa": [head_size],
        "attention.value_length_swa": [head_size],
        "expert_gating_func": [1],
        "expert_group_count": [0, 1],
        "expert_weights_scale": [1.0, 0.0],
        "norm_top_k_prob": [True],
        "rope.dimension_count_swa": [columns],
        "rope.freq_base_swa": [rope["rope_theta"]],
        "rope.scaling.attn_factor": [1.0],
        "rope.scaling.yarn_ext_factor": [1.0],
        "rope.scaling.yarn_log_multiplier": [0.0],
    }
    for key in sorted(neutral.keys() - keys.keys()):
        own.only(key, *neutral[key])
    return own.renamed(keys).updated(
        model_type=model_type,
        vocab_size=file.tensors["token_embd.weight"].shape[0],
        max_position_embeddings=own.count("context_length"),
        num_hidden_layers=_layer_count(own),
        head_dim=head_size,
        rope_parameters=rope | {"partial_rotary_factor": columns / head_size},
        tie_word_embeddings="output.weight" not in file.tensors,
        attention_bias=any(name.endswith("attn_output.bias") for name in file.tensors),
        mlp_bias="blk.0.ffn_down.bias" in file.tensors,
    )


def per_layer(own: Config, key: str) -> list[int]:
    """Each layer's number or flag, whether the file has one for all or one for each."""
    if key not in own:
        return []
    layers, stored = _layer_count(own), own.values[key]
    values = stored if isinstance(stored, list) else [stored] * layers
    if not all(isinstance(value, int) for value in values):
        raise own.error(key, "must be an integer, or an array of them")
    if not layers <= len(values) <= own.count("block_count"):
        raise own.error(key, f"has {len(values)} entries for {layers} layers")
    return values[:layers]


def hybrid(file: Gguf, config: Config, kinds: Sequence[str]) -> Config:
    """Layers without KV heads are of the first of two `kinds`, and the rest are of the second."""
    own, key = file.hyperparameters, "attention.head_count_kv"
    if not (heads := per_layer(own, key)):
        raise own.error(key, "is missing")
    types = [kinds[count > 0] for count in heads]
    return config.updated(layer_types=types, num_key_value_heads=max(heads) or None)


def _layer_count(own: Config) -> int:
    blocks = own.count("block_count", most=MAX_LAYERS)
    return blocks - own.count("nextn_predict_layers", 0, least=0, most=blocks - 1)


def has_experts(file: Gguf) -> bool:
    return file.hyperparameters.count("expert_count", 0, least=0) > 0


def _rope(file: Gguf, head_size: int) -> dict[str, Any]:
    own, kinds = file.hyperparameters, {"none": "default", "linear": "linear", "yarn": "yarn"}
    rope: dict[str, Any] = {"rope_theta": 10_000.0, **own.renamed(_ROPE_KEYS).values}
    if factor := own.number(own.spelling("rope.scaling.factor", "rope.scale_linear"), 0):
        rope["factor"] = factor
    else:
        kinds[""] = "default"  # Ollama writes the keys of a Mistral that has no scaling, empty.
    rope["rope_type"] = own.choice("rope.scaling.type", kinds, "linear" if factor else "none")
    recorded = "rope.scaling.original_context_length" in own
    if rope["rope_type"] == "yarn" and not recorded and ollama.wrote(file):
        raise ollama.refusal(file, "YaRN without its original context")
    # The converter writes one key for two of the config's. `attention_factor` is YaRN's magnitude,
    # which is more than 1. `attn_factor` damps it, and neither transformers nor llama.cpp reads it.
    if (magnitude := own.number("rope.scaling.yarn_attn_factor", 1)) > 1:
        rope["attention_factor"] = magnitude
    elif "rope.scaling.yarn_attn_factor" in own:
        log.warning(
            "yarn_attn_factor %.3g is read as attn_factor, which has no effect. If the model's "
            "config.json calls it attention_factor, serve that folder instead",
            magnitude,
        )
    if factors := file.tensors.get("rope_freqs.weight"):
        if rope["rope_type"] != "default" and factor != 1:
            raise own.error("rope.scaling.factor", f"cannot be combined with {factors.name}")
        rope |= {"rope_type": "listed", "factors": rope_factors(factors, head_size)}
    return rope


def rope_factors(tensor: Tensor, head_size: int) -> list[float]:
    if tensor.size > head_size:
        raise LoadError(f"tensor {tensor.name} has more values than a head has columns")
    factors: list[float] = tensor.floats().tolist()
    return factors


def experts(module: str = "mlp", router: str = "gate") -> dict[str, str]:
    """The names of a layer's router and stacked experts, which the family keeps under `module`."""
    parts = ("gate", "up", "down", "gate_up")
    stacks = {f"ffn_{part}_exps": f"{module}.experts.{part}_proj" for part in parts}
    return stacks | {"ffn_gate_inp": f"{module}.{router}"}


def decoder_tensors(
    file: Gguf,
    config: Config,
    layer: Mapping[str, str],
    bundled: Collection[str] = (),
    ends: Mapping[str, str] = {},
) -> Tensors:
    """Every tensor under its name in transformers. `layer` has the names within a layer.

    `ends` has those outside the layers that differ from Llama's. Tensors that match a pattern in
    `bundled` keep their names, for `build` to skip.
    """
    if "attn_q" in layer and any(".attn_qkv." in name for name in file.tensors):
        heads = config.count(config.spelling("num_key_value_heads", "num_attention_heads"))
        rows = heads * config.count("head_dim")
        file = split(file, "attn_qkv", "attn_q", {"attn_k": rows, "attn_v": rows}, "attn_output")
    # Blocks for multi-token prediction follow the model's own.
    blocks = (re.match(r"blk\.(\d{1,9})\.", name) for name in file.tensors)
    layers = config.count("num_hidden_layers")
    mtp = {each.string: f"mtp.{each.string}" for each in blocks if each and int(each[1]) >= layers}
    kept = {name: name for name in file.tensors if any(fnmatchcase(name, p) for p in bundled)}
    # The frequencies have become part of the config.
    stored = {name: each for name, each in file.tensors.items() if name != "rope_freqs.weight"}
    names = {**_ENDS, **ends, **mtp, **kept}
    return rename(replace(file, tensors=stored), names, layer, "blk", "model.layers")


def rename(
    file: Gguf, names: Mapping[str, str], layer: Mapping[str, str], block: str, module: str
) -> Tensors:
    """Renames by `names`, or else from `block.N` to `module.N` and within that by `layer`.

    A name is looked up whole, and failing that without its `.weight` or `.bias`.
    """
    tensors, pattern = {}, re.compile(rf"{re.escape(block)}\.(\d+)\.(.+)")
    for stored, tensor in file.tensors.items():
        table, prefix, name = names, "", stored
        if stored not in names and (inner := pattern.fullmatch(stored)):
            table, prefix, name = layer, f"{module}.{inner[1]}.", inner[2]
        stem = name if name in table else name.rpartition(".")[0]
        if stem not in table or (name := prefix + table[stem] + name[len(stem) :]) in tensors:
            raise LoadError(f"{file.files[0]}: tensor {stored} has no place in this model")
        tensors[name] = tensor
    return tensors


def split(file: Gguf, fused: str, first: str, rest: Mapping[str, int], beside: str = "") -> Gguf:
    """Cuts a fused tensor into `first` and the `rest`, which have the given numbers of rows.

    With `beside`, only layers that have that tensor too are changed.
    """
    tensors = dict(file.tensors)
    for name, tensor in file.tensors.items():
        block, found, suffix = name.partition(f".{fused}.")
        if not found or f"{block}.{beside or fused}.weight" not in file.tensors:
            continue
        rows = {first: tensor.shape[0] - sum(rest.values()), **rest}
        parts = [f"{block}.{part}.{suffix}" for part in rows]
        # One that cannot be cut stays whole, and is then refused by its name.
        if rows[first] > 0 and not any(part in tensors for part in parts):
            del tensors[name]
            for part, bounds in zip(parts, pairwise([0, *accumulate(rows.values())]), strict=True):
                tensors[part] = tensor.rows(*bounds)
    return replace(file, tensors=tensors)


def edit(tensors: Tensors, changes: Edits) -> Tensors:
    """Each tensor is changed as the first pattern that matches its name says."""

    def edited(name: str, tensor: Tensor) -> Tensor:
        change = next((changes[each] for each in changes if fnmatchcase(name, each)), None)
        return change(tensor) if change else tensor

    return {name: edited(name, tensor) for name, tensor in tensors.items()}


def unpermute(tensors: Tensors, config: Config) -> Tensors:
    """For a converter that reorders the rows of q and k, so that RoPE pairs neighbours."""
    size = config.count("head_dim")

    def restore(tensor: Tensor) -> Tensor:
        rows = tensor.shape[0]
        if size % 2 or rows % size or (tensor.dtype.quantised and len(tensor.shape) == 1):
            raise LoadError(f"tensor {tensor.name} does not hold whole heads of {size} rows")
        # Row 2i + j of each stored head is row i of its half j.
        return tensor.take(np.arange(rows).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())

    return edit(tensors, {"*.[qk]_proj.*": restore})


def computed(function: Callable[[Floats], Array], tensor: Tensor) -> Tensor:
    """A function of a tensor's values, in float32. It reads nothing yet."""

    def assemble(*_: Array) -> Array:
        with np.errstate(invalid="ignore"):  # A stored NaN shows in the logits, like any other.
            return function(tensor.floats()).astype(np.float32)

    return Tensor(tensor.name, DType.F32, tensor.shape, tensor.extents, assemble)


def integers(own: Config, key: str) -> Tensor:
    """A tensor of 64-bit integers, which the converter turns into an array under `key`."""
    values = own.list_of(int, key)
    if not all(0 <= value < 2**63 for value in values):
        raise own.error(key, "must hold integers from 0 to 2**63 - 1")
    return Tensor.of_longs(values, own.prefix + key)


def minus_one(tensor: Tensor) -> Tensor:
    """Where a norm's weights are offsets from one, the converter has added the one."""
    return computed(lambda weight: weight - 1, tensor)


def depthwise(taps: Tensor) -> Tensor:
    """The converter drops a convolution's axis of one input channel."""
    return taps.reshaped(taps.shape[0], 1, *taps.shape[1:])


def log_rate(tensor: Tensor) -> Tensor:
    """For a recurrent layer's `A_log`, the converter stores -exp(A_log), which can underflow."""
    return computed(lambda rate: arithmetic.log_each(np.maximum(-rate, np.float64(1e-38))), tensor)
