"""Compares a model with a quarter of its experts cached against the same model resident.

    python -m benchmarks.streaming.quarter_cache MODEL [--only speed hits memory]

It stops if the two ever differ in a token or a log-probability.
"""

import random
import statistics
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from benchmarks import harness
from benchmarks.streaming import replay
from shunter.backends.cpu import CpuBackend
from shunter.backends.cpu.files import Buffer, Files
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE, Logprobs, SamplingMetadata, Segment
from shunter.checkpoints import open_checkpoint
from shunter.models import build_model
from shunter.plan import Attention
from shunter.sampling import Sampling
from shunter.settings import Settings, Streaming

MB = 1 << 20
CONTEXT, PROMPT, ANSWER = 1024, 512, 32
OPENINGS = (
    "A steam locomotive works as follows.",
    'def merge(left: list[int], right: list[int]) -> list[int]:\n    """',
    "Il était une fois, à Paris, un chat qui",
    "A train travels 120 km in 1.5 hours. To find how long 300 km take, we first",
    "Lentil soup\n\nIngredients:",
)


@dataclass
class Run:
    tokens: list[int]
    logprobs: list[Logprobs]
    trace: list[Counter[tuple[int, int]]]
    prefill_seconds: float = 0.0
    token_seconds: float = 0.0
    token_bytes: float = 0.0
    token_stall: float = 0.0


def generate(program: CpuProgram, prompt: list[int], count: int, traced: bool = False) -> Run:
    """Routes are reported for output rows, so a traced run reads out the whole prompt."""
    tokens, blocks = array("i", prompt), array("i", range(CONTEXT // BLOCK_SIZE))
    draw = SamplingMetadata(Sampling(temperature=0.7, logprobs=1), key=1, prompt_length=len(prompt))
    run, marks, start = Run([], [], []), [], 0
    began = time.perf_counter()
    for _ in range(count):
        rows = len(tokens) - start
        result = program.run([Segment(tokens, start, rows, rows if traced else 1, blocks, draw)])
        marks.append((time.perf_counter(), program.counters()))
        start = len(tokens)
        tokens.append(result.outcomes[0].tokens[-1])
        run.logprobs += result.outcomes[0].logprobs
        for layer, routes in enumerate(result.routes.swapaxes(0, 1) if traced else ()):
            run.trace.append(Counter((layer, int(expert)) for expert in routes.flat))
    (first, before), (last, after) = marks[0], marks[-1]
    run.tokens = tokens.tolist()
    run.prefill_seconds, run.token_seconds = first - began, (last - first) / (count - 1)
    run.token_bytes, run.token_stall = (
        (after.get(name, 0) - before.get(name, 0)) / (count - 1)
        for name in ("expert_read_bytes", "expert_stall_seconds")
    )
    return run


class Benchmark:
    def __init__(self, model: str, io_threads: int) -> None:
        checkpoint = open_checkpoint(model)
        self.model, self.io_threads = model, io_threads
        self.plan = build_model(checkpoint).plan
        tokenizer = checkpoint.vocabulary().tokenizer
        self.openings = [tokenizer.encode(text).ids for text in OPENINGS]
        self.experts = [expert for op in self.plan.expert_layers for expert in op.experts]
        self.expert_bytes = sum(m.nbytes for expert in self.experts for m in expert.matrices)
        self.resident = self.load(None)

    @cached_property
    def prompt(self) -> list[int]:
        """The model's own writing, so that its routes are natural."""
        return generate(self.resident, self.openings[0], PROMPT).tokens[:PROMPT]

    def load(self, share: float | None) -> CpuProgram:
        streaming = Streaming()
        if share is not None:
            streaming = Streaming(True, self.cache_mb(share), io_threads=self.io_threads)
        backend = CpuBackend(Settings(self.model, streaming=streaming))
        return backend.load(self.plan, Limits(PROMPT, 1, CONTEXT))

    def cache_mb(self, share: float) -> int:
        return round(self.expert_bytes * share / MB)

    def disk_rate(self) -> float:
        """Bytes per second for the same reads as streaming makes, with nothing else to do."""
        extents = [e for expert in self.experts for m in expert.matrices for e in m.extents]
        extents = random.Random(0).sample(extents, min(len(extents), 2000))

        def lane(first: int) -> None:
            buffer = Buffer()
            for extent in extents[first :: self.io_threads]:
                files.read([extent], buffer)

        with closing(Files(extents, direct=True)) as files, ThreadPoolExecutor(64) as pool:
            seconds, _ = harness.timed(lambda: list(pool.map(lane, range(self.io_threads))))
        return sum(extent.size for extent in extents) / seconds

    def speed(self, rounds: int) -> None:
        figures = []
        for _ in range(rounds):
            resident = generate(self.resident, self.prompt, ANSWER)
            with closing(self.load(1 / 4)) as program:
                streamed = generate(program, self.prompt, ANSWER)
            require_identical(resident, streamed)
            rate = self.disk_rate()
            bound = max(resident.token_seconds, streamed.token_bytes / rate)
            figures.append(
                {
                    "resident prefill, tok/s": PROMPT / resident.prefill_seconds,
                    "cold streamed prefill, tok/s": PROMPT / streamed.prefill_seconds,
                    "  over resident": resident.prefill_seconds / streamed.prefill_seconds,
                    "disk, MB/s": rate / MB,
                    "read per token, MB": streamed.token_bytes / MB,
                    "resident token, ms": 1e3 * resident.token_seconds,
                    "reading alone, ms": 1e3 * streamed.token_bytes / rate,
                    "streamed token, ms": 1e3 * streamed.token_seconds,
                    "  of which stalled, ms": 1e3 * streamed.token_stall,
                    "  over the larger of the two": streamed.token_seconds / bound,
                }
            )
        for name in figures[0]:
            print(f"{name:30}{statistics.median(each[name] for each in figures):9.2f}")

    def hits(self) -> None:
        expected = [generate(self.resident, text, 2 * ANSWER, True) for text in self.openings]
        trace = [wanted for run in expected for wanted in run.trace]
        with closing(self.load(1 / 4)) as program:
            for opening, resident in zip(self.openings, expected, strict=True):
                require_identical(resident, generate(program, opening, 2 * ANSWER, True))
            print(f"hits of the running cache: {program.counters()['expert_cache_hit_rate']:.1%}")
        print("replayed  shunter     LRU  optimum")
        for part in 16, 8, 4, 2:
            caches = replay.shunter, replay.least_recently_used, replay.optimum
            rates = (cache(trace, len(self.experts) // part) for cache in caches)
            print(f"1/{part:<6}", *(f"{rate:8.1%}" for rate in rates))

    def memory(self) -> None:
        cache = self.cache_mb(1 / 4)
        body = {"prompt": self.prompt, "max_tokens": ANSWER, "ignore_eos": True}
        with harness.serve(self.model, "--moe-stream", "--cache-mb", cache) as server:
            assert server.post("/v1/completions", body).status == 200
            peak = harness.memory_bytes(server, peak=True) / MB
        dense = (sum(tensor.nbytes for tensor in self.plan.tensors) - self.expert_bytes) / MB
        kv_width = sum(2 * op.k.width for op in self.plan.ops if isinstance(op, Attention))
        kv = (PROMPT + ANSWER) * kv_width * 2 / MB
        print(
            f"the server's peak memory: {peak:.0f} MB = {dense:.0f} dense + {cache} cache"
            f" + {kv:.0f} KV + {peak - dense - cache - kv:.0f} other"
        )


def require_identical(resident: Run, streamed: Run) -> None:
    if (resident.tokens, resident.logprobs) != (streamed.tokens, streamed.logprobs):
        raise SystemExit("streamed output differs from resident output")


def main() -> None:
    parts = ["speed", "hits", "memory"]
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--io-threads", type=int, default=Streaming().io_threads)
    options = parser.parse_args()
    benchmark = Benchmark(options.model, options.io_threads)
    if "speed" in options.only:
        benchmark.speed(options.rounds)
    if "hits" in options.only:
        benchmark.hits()
    if "memory" in options.only:
        benchmark.memory()


if __name__ == "__main__":
    main()
