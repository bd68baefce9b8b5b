"""Checks and measures the CUDA path, offline and on random weights.

    python benchmarks/gpu.py [checks] [accuracy] [speed]

With no argument it does all three. It exits with 1 if a check fails or the GPU's logits stray.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from shunter import runtime
from shunter.backends.step import Readout
from shunter.checkpoints import dummy_checkpoint
from shunter.engine import Engine, Request, Update
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Precision, Settings, Speculation

ROOT = Path(__file__).parents[1]
MODEL = "tr-hash-moe-500m"
VOCABULARY = 32_000
PROMPT, OUTPUT, LONG_PROMPT = 128, 256, 1792
BATCHES = (1, 8, 64)
REPEATS = 3

GREEDY = Sampling(temperature=0)
SAMPLED = Sampling(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1)
"""The model's own defaults."""

KL_LIMITS = {Precision.FLOAT32: 1e-8, Precision.FLOAT16: 1e-4, Precision.BFLOAT16: 5e-3}

ON_THE_GPU = "torch and not offline and not real_weights"
CHECKS = (
    ("tests/torch_backend", "tests/models", "tests/engine", "-k", ON_THE_GPU),
    ("tests/kernels",),  # The native back end is the reference here, so it is checked too.
)

random = np.random.default_rng(0)


def checks() -> bool:
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    runs = [subprocess.run([*command, *each], cwd=ROOT, env=environment) for each in CHECKS]
    return not any(run.returncode for run in runs)


def accuracy() -> bool:
    request = Request(prompt(512), 0, readout=Readout.LOGITS)

    def log_probabilities(backend: BackendChoice, dtype: Precision) -> tuple[str, torch.Tensor]:
        with serving(backend, dtype) as started:
            logits = torch.tensor(started.engine.complete([request])[0].rows)
            return started.backend.description, logits.double().log_softmax(1)

    native, expected = log_probabilities(BackendChoice.CPU, Precision.FLOAT32)
    print(f"\n{MODEL} over 512 positions, against {native} in float32")
    print(f"{'':44}{'mean KL':>10}{'largest error':>15}{'same top token':>16}")
    close = True
    for dtype, limit in KL_LIMITS.items():
        name, found = log_probabilities(BackendChoice.TORCH, dtype)
        divergence = float((expected.exp() * (expected - found)).sum(1).mean())
        error = (expected - found).abs().max()
        agreement = (expected.argmax(1) == found.argmax(1)).double().mean()
        print(f"{name:44}{divergence:10.1e}{error:15.1e}{agreement:16.1%}")
        close &= divergence < limit
    return close


def speed() -> bool:
    print(f"\nDecoding, tokens/s: {PROMPT} tokens in, {OUTPUT} out, bfloat16, median of {REPEATS}")
    print(f"{'batch':44}" + "".join(f"{batch:10}" for batch in BATCHES))

    def report(name: str, measure: Any, *arguments: object) -> None:
        rates = [
            statistics.median(measure(batch, *arguments) for _ in range(REPEATS))
            for batch in BATCHES
        ]
        print(f"{name:44}" + "".join(f"{rate:10,.0f}" for rate in rates), flush=True)

    with serving(BackendChoice.TORCH, Precision.BFLOAT16) as started:
        engine, parameters = started.engine, started.model.parameter_count
        report(f"{MODEL}, greedy", decode_rate, engine, GREEDY, PROMPT)
        report("  with its default sampling", decode_rate, engine, SAMPLED, PROMPT)
        report(f"  greedy, {LONG_PROMPT} tokens in", decode_rate, engine, GREEDY, LONG_PROMPT)
        report(f"  reading prompts of {LONG_PROMPT}", prefill_rate, engine)
    llama = same_size_llama()
    report("transformers generate(), Llama, greedy", transformers_rate, llama)
    print(f"Parameters: {parameters:,} and {llama.num_parameters():,}")
    return True


@contextmanager
def serving(backend: BackendChoice, dtype: Precision) -> Iterator[runtime.Runtime]:
    settings = Settings(
        MODEL, backend=backend, dtype=dtype, max_batch_size=64, speculative=Speculation.OFF
    )
    started = runtime.start(settings, dummy_checkpoint(MODEL))
    try:
        if not started.backend.description.startswith(backend):
            sys.exit(f"The model was loaded on {started.backend.description}")
        yield started
    finally:
        started.engine.close()


def prompt(length: int) -> list[int]:
    return random.integers(0, VOCABULARY, length).tolist()


def decode_rate(batch: int, engine: Engine, sampling: Sampling, length: int) -> float:
    """Counted while all are decoding: from the last one's first token to the first one's end."""
    requests = [Request(prompt(length), OUTPUT, sampling, seed=n) for n in range(batch)]
    engine.complete([Request(each.prompt, 1) for each in requests])  # So that they start together.
    unstarted = set(requests)
    times: list[float] = []
    ends: SimpleQueue[tuple[int, str | None]] = SimpleQueue()

    def listen(update: Update) -> None:
        unstarted.discard(update.request)
        if not unstarted:
            times.append(time.perf_counter())
        if update.finish:
            ends.put((len(times), update.error))

    engine.submit(requests, listen)
    counts, errors = zip(*(ends.get() for _ in requests), strict=True)
    assert not any(errors), errors
    # Whole steps only, so that both ends of the interval are at the same point of a step.
    tokens = (counts[0] - 1) // batch * batch
    return tokens / (times[tokens] - times[0])


def prefill_rate(batch: int, engine: Engine) -> float:
    requests = [Request(prompt(LONG_PROMPT), 1, GREEDY) for _ in range(batch)]
    began = time.perf_counter()
    engine.complete(requests)
    return batch * LONG_PROMPT / (time.perf_counter() - began)


def same_size_llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=4864 + 512,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=4,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def transformers_rate(batch: int, model: Any) -> float:
    """Over the 32 tokens after the first."""
    tokens = torch.randint(VOCABULARY, (batch, PROMPT), device="cuda")

    def seconds(count: int) -> float:
        began = time.perf_counter()
        mask = torch.ones_like(tokens)
        model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - began

    return batch * 32 / (seconds(33) - seconds(1))


def main() -> int:
    parts = {part.__name__: part for part in (checks, accuracy, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    began = time.perf_counter()
    failed = [name for name in chosen if not parts[name]()]
    outcome = f"FAILED: {', '.join(failed)}" if failed else "Passed"
    print(f"\n{outcome} on {torch.cuda.get_device_name()} in {time.perf_counter() - began:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
