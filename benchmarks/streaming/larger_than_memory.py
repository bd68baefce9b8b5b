"""Serves a random model of Qwen3-30B-A3B's shape, 32 GB at Q8_0, beside llama.cpp.

    python -m benchmarks.streaming.larger_than_memory write FILE
    python -m benchmarks.streaming.larger_than_memory race FILE [--llama-server PATH]

The servers run one after the other, since each wants all the memory. Random routers spread tokens
almost evenly over the experts, so either server's cache does worse than on a trained model.
"""

import argparse
import json
import math
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np

from benchmarks import harness
from shunter.checkpoints import dummy_checkpoint

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 151_936, 2048, 32, 4, 128
EXPERTS, EXPERTS_USED, EXPERT_WIDTH = 128, 8, 768

BLOCK = np.dtype([("scale", np.float16), ("codes", np.int8, 32)])
CODE_DEVIATION = 73.6
"""Of whole numbers drawn evenly from -127 to 127."""


def shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd", (VOCABULARY, WIDTH)
    yield "output_norm", (WIDTH,)
    yield "output", (VOCABULARY, WIDTH)
    block = {
        "attn_norm": (WIDTH,),
        "attn_q": (HEADS * HEAD_SIZE, WIDTH),
        "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
        "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
        "attn_q_norm": (HEAD_SIZE,),
        "attn_k_norm": (HEAD_SIZE,),
        "attn_output": (WIDTH, HEADS * HEAD_SIZE),
        "ffn_norm": (WIDTH,),
        "ffn_gate_inp": (EXPERTS, WIDTH),
        "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
        "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
        "ffn_down_exps": (EXPERTS, WIDTH, EXPERT_WIDTH),
    }
    for layer in range(layers):
        yield from ((f"blk.{layer}.{name}", shape) for name, shape in block.items())


def tensors(layers: int) -> Iterator[tuple[str, np.ndarray]]:
    """Each matrix is a window on a pool of random blocks, so that writing is all the work."""
    rng = np.random.default_rng(0)
    pools = {}
    # Embeddings outweigh what the layers add, or all tokens would drift to the same experts.
    for kind, deviation in ("token_embd", 4.0), ("other", WIDTH**-0.5):
        pool = pools[kind] = np.empty(VOCABULARY * WIDTH // 32 + 1, BLOCK)
        pool["scale"] = deviation / CODE_DEVIATION
        pool["codes"] = rng.integers(-127, 128, pool["codes"].shape, np.int8)
    for name, shape in shapes(layers):
        if name.endswith("norm"):
            yield name, np.ones(shape, np.float32)
        elif name.endswith("gate_inp"):
            yield name, rng.standard_normal(shape, np.float32) / math.sqrt(WIDTH)
        else:
            pool, count = pools.get(name, pools["other"]), math.prod(shape) // 32
            start = rng.integers(len(pool) - count)
            yield name, pool[start : start + count].view(np.uint8).reshape(*shape[:-1], -1)


def write(path: Path, layers: int) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(262_144)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(EXPERTS_USED * EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(EXPERTS_USED)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)

    invented = dummy_checkpoint({"vocab_size": VOCABULARY}).vocabulary().tokenizer
    model = json.loads(invented.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * (VOCABULARY - 3)
    )
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(0)
    writer.add_bos_token_id(2)

    for name, data in tensors(layers):
        stored = gguf.GGMLQuantizationType.Q8_0 if data.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    drop_from_page_cache(path)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, command: Sequence[object], options: argparse.Namespace) -> None:
    drop_from_page_cache(options.file)
    began = time.perf_counter()
    with harness.start(*command) as server:
        print(f"{name}: ready in {time.perf_counter() - began:.1f} s", flush=True)
        rates = [complete(server, turn, options) for turn in range(options.rounds)]
        prefill, decode = map(statistics.median, zip(*rates, strict=True))
        print(f"  median prefill {prefill:.1f}, decode {decode:.2f} tok/s")
        print(f"  peak memory {harness.memory_bytes(server, peak=True) >> 20} MB", flush=True)


def complete(server: harness.Server, seed: int, options: argparse.Namespace) -> tuple[float, float]:
    """Tokens per second of prefill, and of decoding."""
    prompt = random.Random(seed).choices(range(300, VOCABULARY), k=options.prompt)
    body = {"prompt": prompt, "max_tokens": options.tokens, "ignore_eos": True}
    body |= {"temperature": 1, "seed": prompt[0]}
    events = list(harness.stream(server, "/v1/completions", body))
    first, last = events[0], events[-1]
    if [choice["finish_reason"] for choice in last.data.get("choices", ())] != ["length"]:
        raise SystemExit(f"the completion ended early: {last.data}")
    prefill = options.prompt / first.seconds
    decode = (options.tokens - 1) / max(last.seconds - first.seconds, 1e-9)
    print(f"  prefill {prefill:.1f}, decode {decode:.2f} tok/s", flush=True)
    return prefill, decode


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("action", choices=["write", "race"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=48, help="fewer make a smaller file")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=24, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.action == "write":
        write(options.file, options.layers)
        return
    shared = ["-m", options.file, "-t", options.threads]
    measure("shunter", [*harness.SHUNTER, "serve", *shared], options)
    if options.llama_server:
        measure("llama.cpp", [options.llama_server, *shared, "-c", 4096, "-np", 1], options)


if __name__ == "__main__":
    main()
