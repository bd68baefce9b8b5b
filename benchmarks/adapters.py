"""What a LoRA adapter costs, against the same model without it, in one process.

    python -m benchmarks.adapters [MODEL ...] [--quantization int8] [--rank 16] [--dtype F32]

The adapters are noise on all seven projections of every layer. `F32` is how PEFT saves them.
"""

import json
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from benchmarks.harness import parser, print_ratios, take_turns
from shunter import runtime
from shunter.engine import Request, Update
from shunter.plan import DType, Tensor
from shunter.settings import Quantization, Settings, Speculation
from tests.support.writing import write_safetensors

BATCH, DECODED, PROMPT = 8, 24, 256


def write_adapter(started: runtime.Runtime, folder: Path, rank: int, dtype: DType) -> None:
    rng, tensors = np.random.default_rng(), []
    for name, matrix in started.report.names.items():
        if name.endswith("_proj.weight"):
            for side, shape in ("A", (rank, matrix.shape[1])), ("B", (matrix.shape[0], rank)):
                noise = rng.normal(0, 0.01, shape).astype(np.float32)
                stored = noise.view(np.uint32) >> 16 if dtype is DType.BF16 else noise
                key = f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"
                tensors.append(Tensor(key, dtype, shape, (), partial(stored.astype, dtype.storage)))
    folder.mkdir()
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def step_milliseconds(
    started: runtime.Runtime, models: Sequence[str | None], prompt: int, tokens: int, _: int
) -> float:
    """Of the median step of decoding or, with one token, of reading the prompt."""
    ids = range(started.engine.vocab_size)
    requests = [
        Request(random.choices(ids, k=prompt), tokens, adapter=started.adapters.find(model))
        for model in models
    ]
    times, ended = [time.perf_counter()], SimpleQueue[Update]()

    def listen(update: Update) -> None:
        if update.request is requests[0]:
            times.append(time.perf_counter())
        if update.finish:
            ended.put(update)

    started.engine.submit(requests, listen)
    assert not any(ended.get().error for _ in requests)
    return 1000 * float(np.median(np.diff(times)))


def measure(settings: Settings, rank: int, dtype: DType, rounds: int) -> None:
    started, names = runtime.start(settings), [f"adapter-{number}" for number in range(BATCH)]
    with closing(started.engine):
        for number, name in enumerate(names):
            write_adapter(started, Path(settings.lora_dir or "", name), rank, dtype)
            started.adapters.load(number, name, name, 1.0)
        print(f"\n{settings.model} on {started.backend.description}, rank {rank}, {dtype.name}")
        alone = {"no adapter": [None], "an adapter": names[:1]}
        together = {"no adapter": [None] * BATCH, "one for all": names[:1] * BATCH}
        for title, sides, prompt, tokens, turns in (
            ("Decoding", alone, 8, DECODED, rounds),
            (f"Decoding {BATCH}", together | {"one each": names}, 2, DECODED // 2, rounds // 3),
            (f"A prompt of {PROMPT}", alone, PROMPT, 1, rounds // 3),
        ):
            print(title)
            step = partial(step_milliseconds, started)
            runs = {name: partial(step, models, prompt, tokens) for name, models in sides.items()}
            print_ratios(take_turns(runs, max(turns, 1)), "ms a step")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("models", nargs="*", default=["smollm2-135m"])
    flags.add_argument("--quantization", type=Quantization, default=Quantization.NONE)
    flags.add_argument("--rank", type=int, default=16)
    flags.add_argument("--dtype", choices=["F32", "F16", "BF16"], default="F32")
    flags.add_argument("--rounds", type=int, default=9)
    asked = flags.parse_args()
    for model in asked.models:
        with tempfile.TemporaryDirectory() as folder:
            settings = Settings(
                model, lora_dir=folder, quantization=asked.quantization, speculative=Speculation.OFF
            )
            measure(settings, asked.rank, DType[asked.dtype], asked.rounds)


if __name__ == "__main__":
    main()
