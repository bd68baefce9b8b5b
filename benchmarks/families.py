"""Writes GGUF files of random weights in published models' layer shapes, and races on them.

python -m benchmarks.families FOLDER [SHAPE ...] [--llama-server PATH]

A file has a few layers, in about the model's own proportions, and a vocabulary cut by as much, so
that the head keeps its share of the work. Tensor types follow Q4_K_M. The head is never tied: with
random weights a tied one repeats a token for ever, which would always choose the same experts.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks import harness
from shunter.bench.run import race
from shunter.bench.targets import WORDS, ServerTarget
from shunter.bench.workloads import WORKLOADS

Keys = dict[str, Any]
Specs = Iterator[tuple[str, tuple[int, ...], Type]]

COMMON = {"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}


def wide(layer: int) -> Type:
    """Q4_K_M gives more bits to the most sensitive matrices of half the layers."""
    return Type.Q6_K if layer % 2 else Type.Q4_K


def of_layer(keys: Keys, key: str, layer: int) -> Any:
    return keys[key][layer] if isinstance(keys[key], list) else keys[key]


def norms(width: int, *names: str) -> Specs:
    return ((f"{name}_norm.weight", (width,), Type.F32) for name in names)


def mlp(layer: int, width: int, inner: int, suffix: str = "", *stack: int) -> Specs:
    yield f"ffn_gate{suffix}.weight", (*stack, inner, width), Type.Q4_K
    yield f"ffn_up{suffix}.weight", (*stack, inner, width), Type.Q4_K
    yield f"ffn_down{suffix}.weight", (*stack, width, inner), wide(layer)


def experts(keys: Keys, layer: int, inner: int) -> Specs:
    width, count = keys["embedding_length"], keys["expert_count"]
    yield "ffn_gate_inp.weight", (count, width), Type.F32
    yield from mlp(layer, width, inner, "_exps", count)


def attention(keys: Keys, layer: int, head_size: int, stored: str = "kv") -> Specs:
    width, queries = keys["embedding_length"], keys["attention.head_count"] * head_size
    yield "attn_q.weight", (queries, width), Type.Q4_K
    for name in stored:
        rows = of_layer(keys, "attention.head_count_kv", layer) * head_size
        yield f"attn_{name}.weight", (rows, width), wide(layer) if name == "v" else Type.Q4_K
    yield "attn_output.weight", (width, queries), Type.Q4_K


def gemma4_layer(keys: Keys, layer: int) -> Specs:
    width, sparse = keys["embedding_length"], "expert_count" in keys
    sliding = keys["attention.sliding_window_pattern"][layer]
    size = keys["attention.key_length_swa" if sliding else "attention.key_length"]
    borrows = layer >= keys["block_count"] - keys["attention.shared_kv_layers"]
    stored = "" if borrows else "k" if sparse and not sliding else "kv"
    yield from attention(keys, layer, size, stored)
    yield from norms(size, "attn_q", *["attn_k"] * (not borrows))
    yield from norms(width, "attn", "post_attention", "ffn", "post_ffw")
    yield from mlp(layer, width, keys["feed_forward_length"])
    yield "layer_output_scale.weight", (1,), Type.F32
    if extra := keys["embedding_length_per_layer_input"]:
        yield "inp_gate.weight", (extra, width), Type.Q4_K
        yield "proj.weight", (width, extra), Type.Q4_K
        yield from norms(width, "post")
    if sparse:
        yield from experts(keys, layer, keys["expert_feed_forward_length"])
        yield "ffn_gate_inp.scale", (width,), Type.F32
        yield "ffn_down_exps.scale", (keys["expert_count"],), Type.F32
        for name in "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2":
            yield f"{name}.weight", (width,), Type.F32


def gemma4_ends(keys: Keys) -> Specs:
    width, extra = keys["embedding_length"], keys["embedding_length_per_layer_input"]
    yield from norms(width, "output")
    yield "rope_freqs.weight", (keys["attention.key_length"] // 2,), Type.F32
    if total := extra * keys["block_count"]:
        yield "per_layer_token_embd.weight", (keys["vocab_size"], total), Type.Q6_K
        yield "per_layer_model_proj.weight", (total, width), Type.BF16
        yield from norms(extra, "per_layer_proj")


def lfm2_layer(keys: Keys, layer: int) -> Specs:
    width = keys["embedding_length"]
    yield from norms(width, "attn", "ffn")
    if keys["attention.head_count_kv"][layer]:
        size = width // keys["attention.head_count"]
        yield from attention(keys, layer, size)
        yield from norms(size, "attn_q", "attn_k")
    else:
        yield "shortconv.in_proj.weight", (3 * width, width), Type.Q4_K
        yield "shortconv.conv.weight", (width, keys["shortconv.l_cache"]), Type.F32
        yield "shortconv.out_proj.weight", (width, width), Type.Q4_K
    yield from mlp(layer, width, keys["feed_forward_length"])


def granite_layer(keys: Keys, layer: int) -> Specs:
    width, inner, heads = (
        keys["embedding_length"],
        keys["ssm.inner_size"],
        keys["ssm.time_step_rank"],
    )
    yield from norms(width, "attn", "ffn")
    if keys["attention.head_count_kv"][layer]:
        yield from attention(keys, layer, width // keys["attention.head_count"])
    else:
        channels = inner + 2 * keys["ssm.state_size"]
        yield "ssm_in.weight", (inner + channels + heads, width), Type.Q4_K
        yield "ssm_conv1d.weight", (channels, keys["ssm.conv_kernel"]), Type.F32
        yield "ssm_conv1d.bias", (channels,), Type.F32
        yield "ssm_dt.bias", (heads,), Type.F32
        yield "ssm_a", (heads, 1), Type.F32
        yield "ssm_d", (heads, 1), Type.F32
        yield "ssm_norm.weight", (1, inner), Type.F32
        yield "ssm_out.weight", (width, inner), Type.Q4_K
    if "expert_count" in keys:
        yield from experts(keys, layer, keys["feed_forward_length"])
        yield from mlp(layer, width, keys["expert_shared_feed_forward_length"], "_shexp")
    else:
        yield from mlp(layer, width, keys["feed_forward_length"])


def latent_layer(keys: Keys, layer: int) -> Specs:
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    query_rank, rank = keys["attention.q_lora_rank"], keys["attention.kv_lora_rank"]
    key_size, value_size = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
    rotated = keys["rope.dimension_count"]
    yield from norms(width, "attn", "ffn")
    yield from norms(query_rank, "attn_q_a")
    yield from norms(rank, "attn_kv_a")
    yield "attn_q_a.weight", (query_rank, width), Type.Q4_K
    yield "attn_q_b.weight", (heads * key_size, query_rank), Type.Q4_K
    yield "attn_kv_a_mqa.weight", (rank + rotated, width), Type.Q4_K
    yield "attn_k_b.weight", (heads, rank, key_size - rotated), Type.Q4_K
    yield "attn_v_b.weight", (heads, value_size, rank), Type.Q4_K
    yield "attn_output.weight", (width, heads * value_size), Type.Q4_K
    if layer < keys["leading_dense_block_count"]:
        yield from mlp(layer, width, keys["feed_forward_length"])
    else:
        yield from experts(keys, layer, keys["expert_feed_forward_length"])
        yield "exp_probs_b.bias", (keys["expert_count"],), Type.F32
        yield from mlp(layer, width, keys["expert_feed_forward_length"], "_shexp")


@dataclass(frozen=True)
class Shape:
    architecture: str
    layer: Callable[[Keys, int], Specs]
    ends: Callable[[Keys], Specs]
    """What lies outside the layers, apart from the embedding and the head."""
    keys: Keys

    def tensors(self) -> Specs:
        table = self.keys["vocab_size"], self.keys["embedding_length"]
        yield "token_embd.weight", table, Type.Q4_K
        yield "output.weight", table, Type.Q6_K
        yield from self.ends(self.keys)
        for layer in range(self.keys["block_count"]):
            for name, shape, kind in self.layer(self.keys, layer):
                yield f"blk.{layer}.{name}", shape, kind


def final_norm(name: str) -> Callable[[Keys], Specs]:
    return lambda keys: norms(keys["embedding_length"], name)


GEMMA4 = {
    "attention.key_length": 512, "attention.value_length": 512, "rope.dimension_count": 512,
    "attention.key_length_swa": 256, "attention.value_length_swa": 256,
    "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0,
}  # fmt: skip
GRANITE = {
    "block_count": 10, "vocab_size": 25088, "rope.scaling.finetuned": False,
    "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 1, "embedding_scale": 12.0,
    "residual_scale": 0.22, "logit_scale": 6.0, "attention.scale": 0.0078125,
}  # fmt: skip
SHAPES = {
    "gemma-4-e4b": Shape("gemma4", gemma4_layer, gemma4_ends, GEMMA4 | {
        "block_count": 14, "vocab_size": 87040, "embedding_length": 2560,
        "feed_forward_length": 10240, "attention.head_count": 8, "attention.head_count_kv": 2,
        "attention.sliding_window": 512, "attention.shared_kv_layers": 6,
        "attention.sliding_window_pattern": [layer not in (7, 13) for layer in range(14)],
        "embedding_length_per_layer_input": 256,
    }),
    "gemma-4-26b-a4b": Shape("gemma4", gemma4_layer, gemma4_ends, GEMMA4 | {
        "block_count": 6, "vocab_size": 52224, "embedding_length": 2816,
        "feed_forward_length": 2112, "attention.head_count": 16,
        "attention.head_count_kv": [8] * 5 + [2], "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0, "attention.sliding_window_pattern": [True] * 5 + [False],
        "embedding_length_per_layer_input": 0, "expert_count": 128, "expert_used_count": 8,
        "expert_feed_forward_length": 704,
    }),
    "lfm2-1.2b": Shape("lfm2", lfm2_layer, final_norm("token_embd"), {
        "block_count": 8, "vocab_size": 32768, "embedding_length": 2048,
        "feed_forward_length": 8192, "attention.head_count": 32,
        "attention.head_count_kv": [0, 0, 8, 0, 8, 0, 8, 0], "shortconv.l_cache": 3,
    }),
    "granite-4-h-micro": Shape("granitehybrid", granite_layer, final_norm("output"), GRANITE | {
        "embedding_length": 2048, "feed_forward_length": 8192, "attention.head_count": 32,
        "attention.head_count_kv": [0] * 5 + [8] + [0] * 4, "ssm.inner_size": 4096,
        "ssm.time_step_rank": 64, "expert_shared_feed_forward_length": 8192,
    }),
    "granite-4-h-tiny": Shape("granitehybrid", granite_layer, final_norm("output"), GRANITE | {
        "embedding_length": 1536, "feed_forward_length": 512, "attention.head_count": 12,
        "attention.head_count_kv": [0] * 5 + [4] + [0] * 4, "ssm.inner_size": 3072,
        "ssm.time_step_rank": 48, "expert_count": 64, "expert_used_count": 6,
        "expert_shared_feed_forward_length": 1024,
    }),
    "glm-4.7-flash": Shape("deepseek2", latent_layer, final_norm("output"), {
        "block_count": 7, "vocab_size": 23040, "embedding_length": 2048,
        "feed_forward_length": 10240, "leading_dense_block_count": 1, "attention.head_count": 20,
        "attention.head_count_kv": 1, "attention.q_lora_rank": 768, "attention.kv_lora_rank": 512,
        "attention.key_length": 576, "attention.value_length": 512, "rope.dimension_count": 64,
        "attention.key_length_mla": 256, "attention.value_length_mla": 256, "expert_count": 64,
        "expert_used_count": 4, "expert_shared_count": 1, "expert_feed_forward_length": 1536,
        "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8,
    }),
}  # fmt: skip

NARROW = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
"""What takes the place of a K-quant in rows that its blocks do not fill."""


def random_blocks(rng: np.random.Generator, kind: Type, count: int, deviation: float) -> np.ndarray:
    """Uniform codes, under scales that give them a mean of about zero and that deviation."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    levels = {Type.Q4_K: 16, Type.Q5_0: 32, Type.Q6_K: 64, Type.Q8_0: 256}[kind]
    step = deviation * math.sqrt(12) / levels
    if kind is Type.Q4_K:  # The six-bit scales and minima are all 1.
        blocks[:, :4] = np.float16([step, 7.5 * step]).view(np.uint8)
        blocks[:, 4:16] = [0x01] * 8 + [0x11] * 4
    elif kind is Type.Q6_K:
        blocks[:, -18:-2] = 1
        blocks[:, -2:] = np.float16([step]).view(np.uint8)
    else:
        blocks[:, :2] = np.float16([step]).view(np.uint8)
    return blocks


def values(rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if name.endswith("ssm_a"):
        return -rng.uniform(0.1, 4, shape).astype(np.float32)
    if kind is Type.F32 and ("norm" in name or len(shape) == 1):
        return np.ones(shape, np.float32)
    # An embedding outweighs what the layers add, or all tokens would drift to the same experts.
    deviation = 4.0 if name == "token_embd.weight" else shape[-1] ** -0.5
    if kind in (Type.F32, Type.BF16):
        return gguf.quantize(rng.normal(0, deviation, shape).astype(np.float32), kind)
    return random_blocks(rng, kind, math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0], deviation)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE in which each word of the workloads is one token."""
    space = ByteLevel().pre_tokenize_str("a")[0][0][0]
    pieces = sorted({space + word[:end] for word in WORDS for end in range(1, len(word) + 1)})
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), *pieces]
    tokens += (f"{space}{number}" for number in range(len(tokens), size))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (size - 1))
    writer.add_token_merges([f"{piece[:-1]} {piece[-1]}" for piece in pieces])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def write(shape: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in (COMMON | shape.keys).items():
        add.get(type(value), writer.add_array)(f"{shape.architecture}.{key}", value)
    add_vocabulary(writer, shape.keys["vocab_size"])
    specs = [
        (name, sides, NARROW.get(kind, kind) if sides[-1] % gguf.QK_K else kind)
        for name, sides, kind in shape.tensors()
    ]
    for name, sides, kind in specs:
        size = math.prod(gguf.quant_shape_to_byte_shape(sides, kind))
        writer.add_tensor_info(name, sides, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for spec in specs:
        writer.write_tensor_data(values(rng, *spec))
    writer.close()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the files are, or are written")
    parser.add_argument("shapes", nargs="*", default=[*SHAPES], help=", ".join(SHAPES))
    parser.add_argument("--llama-server", help="race against this program")
    parser.add_argument("--only", default="prefill,decode", help=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    for name in asked.shapes:
        if not (path := asked.folder / f"{name}.gguf").exists():
            write(SHAPES[name], partial := path.with_suffix(".partial"))
            partial.rename(path)
        print(f"{path}: {path.stat().st_size / 1e9:.2f} GB", flush=True)
        if not asked.llama_server:
            continue
        slots = 8 if "crowd" in asked.only else 1  # Idle slots would slow llama-server down.
        options = "-t", asked.threads, "-np", slots, "-c", 2560 * slots, "--cache-ram", 0
        with (
            harness.serve(path, "--threads", asked.threads, "--speculative", "off") as ours,
            harness.start(asked.llama_server, "-m", path, *options) as theirs,
        ):
            targets = {"Shunter": ServerTarget(ours.url), "llama-server": ServerTarget(theirs.url)}
            for result in race(targets, asked.only.split(","), asked.rounds):
                rate, ratio = result.beside["llama-server"]
                print(
                    f"  {result.workload}: {result.tokens_per_second:.1f} tokens/s, "
                    f"{ratio:.2f} times llama-server's {rate:.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
