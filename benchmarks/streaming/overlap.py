"""Compares a streamed token with its two parts alone: its reads, and a resident token.

    python -m benchmarks.streaming.overlap MODEL [--cache-mb N] [--only partial whole hits reads]

The machine's bound is what the two parts would take side by side, if neither waited for the other
and they slowed each other only as bare loops do.

The cache holds a quarter of the experts, unless told. `whole` gives it room for all, and `hits`
compares its choices with other policies'. It stops if streamed and resident output ever differ.
`reads` needs no resident model, and so suits one that does not fit in memory.
"""

import os
import random
import statistics
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from benchmarks import harness
from benchmarks.streaming import replay
from shunter.backends.cpu import CpuBackend, _native
from shunter.backends.cpu.files import Files
from shunter.backends.cpu.program import CpuProgram
from shunter.backends.limits import Limits
from shunter.backends.step import BLOCK_SIZE, Logprobs, SamplingMetadata, Segment
from shunter.checkpoints import open_checkpoint
from shunter.models import build_model
from shunter.sampling import Sampling
from shunter.settings import Settings, Streaming

MB = 1 << 20
CONTEXT, ANSWER = 1024, 48
ROOM_BYTES = 1024 * MB
"""For one read, of which only what the read fills takes up memory."""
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
    seconds: float
    """Like `counts`, for each token after the first."""
    counts: dict[str, float]

    def require_same(self, other: "Run") -> None:
        if (self.tokens, self.logprobs) != (other.tokens, other.logprobs):
            raise SystemExit("streamed output differs from resident output")


def generate(program: CpuProgram, prompt: list[int], seed: int, traced: bool = False) -> Run:
    """Routes are reported for output rows, so a traced run reads out the whole prompt."""
    tokens, blocks = array("i", prompt), array("i", range(CONTEXT // BLOCK_SIZE))
    draw = SamplingMetadata(Sampling(temperature=1.0, logprobs=1), seed, prompt_length=len(prompt))
    logprobs, trace, start = [], [], 0
    for index in range(ANSWER + 1):
        if index == 1:
            began, before = time.perf_counter(), program.counters()
        rows = len(tokens) - start
        segment = Segment(tokens, start, rows, rows if traced else 1, blocks, draw, slot=0)
        result = program.run([segment])
        start = len(tokens)
        tokens.append(result.outcomes[0].tokens[-1])
        logprobs += result.outcomes[0].logprobs
        for layer, routes in enumerate(result.routes.swapaxes(0, 1) if traced else ()):
            trace.append(Counter((layer, int(expert)) for expert in routes.flat))
    seconds = (time.perf_counter() - began) / ANSWER
    counts = {name: (value - before[name]) / ANSWER for name, value in program.counters().items()}
    return Run(tokens.tolist(), logprobs, trace, seconds, counts)


class Benchmark:
    def __init__(self, model: str, io_threads: int, rounds: int) -> None:
        checkpoint = open_checkpoint(model)
        self.model, self.io_threads = model, io_threads
        self.plan = build_model(checkpoint).plan
        tokenizer = checkpoint.vocabulary().tokenizer
        self.openings = [tokenizer.encode(text).ids for text in OPENINGS]
        self.rounds = [(self.openings[seed % len(OPENINGS)], seed) for seed in range(rounds)]
        self.experts = [expert for op in self.plan.expert_layers for expert in op.experts]
        self.expert_mb = sum(m.nbytes for expert in self.experts for m in expert.matrices) / MB

    @cached_property
    def resident(self) -> CpuProgram:
        return self.load(None)

    def load(self, cache_mb: float | None) -> CpuProgram:
        streaming = Streaming()
        if cache_mb is not None:
            streaming = Streaming(True, round(cache_mb), io_threads=self.io_threads)
        backend = CpuBackend(Settings(self.model, streaming=streaming))
        return backend.load(self.plan, Limits(CONTEXT, 1, CONTEXT, slots=1))

    def disk_rate(self, beside: Callable[[], object] = lambda: time.sleep(0.5)) -> float:
        """Bytes per second for bare reads of whole matrices at random, while `beside` runs."""
        extents = [e for expert in self.experts for m in expert.matrices for e in m.extents]
        draw, stop, block = random.Random(), threading.Event(), _native.READ_ALIGNMENT

        def lane() -> int:
            # In huge pages a read is one piece of memory to the disk, instead of one every 4 kB.
            room, done = _native.Memory(ROOM_BYTES).view().data, 0
            while not stop.is_set():
                each = draw.choice(extents)
                start, size = each.offset - each.offset % block, each.size + -each.size % block
                done += os.preadv(files.descriptor(each.path), [room[:size]], start)
            return done

        with closing(Files(extents, direct=True)) as files, ThreadPoolExecutor(64) as pool:
            began = time.perf_counter()
            lanes = [pool.submit(lane) for _ in range(self.io_threads)]
            beside()
            stop.set()
            return sum(each.result() for each in lanes) / (time.perf_counter() - began)

    def sharing(self) -> tuple[float, float]:
        """The parts of their speeds that bare reads and a bare dot loop keep beside each other."""
        device, rates = CpuBackend(Settings(self.model)).device, []

        def compute() -> None:
            end, done = time.perf_counter() + 0.5, []
            while time.perf_counter() < end:
                done.append(device.int8_rate())
            rates.append(statistics.harmonic_mean(done))

        compute()
        reading = self.disk_rate(compute) / self.disk_rate()
        return reading, rates[1] / rates[0]

    def against_reads(self, streamed: Run) -> dict[str, float]:
        wasted = streamed.counts["expert_wasted_read_bytes"]
        needed, rate = streamed.counts["expert_read_bytes"] - wasted, self.disk_rate()
        return {
            "disk, MB/s": rate / MB,
            "needed reads, MB": needed / MB,
            "wasted reads, MB": wasted / MB,
            "needed reads alone, ms": 1e3 * needed / rate,
            "streamed token, ms": 1e3 * streamed.seconds,
            "  of which stalled, ms": 1e3 * streamed.counts["expert_stall_seconds"],
            "  over its reads": streamed.seconds * rate / max(needed, 1),
        }

    def reads(self, cache_mb: float) -> None:
        with closing(self.load(cache_mb)) as program:
            print_medians([self.against_reads(generate(program, *each)) for each in self.rounds])

    def partial(self, cache_mb: float) -> None:
        figures = []
        with closing(self.load(cache_mb)) as program:
            generate(program, self.openings[-1], seed=len(self.rounds))
            for prompt, seed in self.rounds:
                resident, streamed = (generate(p, prompt, seed) for p in (self.resident, program))
                streamed.require_same(resident)
                reads = self.against_reads(streamed)
                parts = 1e3 * resident.seconds, reads["needed reads alone, ms"]
                reading, computing = self.sharing()
                bound = least_time(parts, (computing, reading))
                figures.append(
                    reads
                    | {
                        "  over the larger part": 1e3 * streamed.seconds / max(parts),
                        "  over the sum of both": 1e3 * streamed.seconds / sum(parts),
                        "  over the machine's bound": 1e3 * streamed.seconds / bound,
                        "resident token, ms": 1e3 * resident.seconds,
                        "bare reads beside bare dots": reading,
                        "bare dots beside bare reads": computing,
                        "bound over the larger part": bound / max(parts),
                    }
                )
        print(f"{cache_mb:.0f} of {self.expert_mb:.0f} MB cached")
        print_medians(figures)

    def whole(self) -> None:
        figures = []
        with closing(self.load(2 * self.expert_mb)) as program:
            for prompt, seed in self.rounds:
                generate(program, prompt, seed)
                resident, streamed = (generate(p, prompt, seed) for p in (self.resident, program))
                streamed.require_same(resident)
                figures.append({"all cached, over resident": streamed.seconds / resident.seconds})
        print_medians(figures)

    def hits(self) -> None:
        expected = [generate(self.resident, text, 1, traced=True) for text in self.openings]
        trace = [wanted for run in expected for wanted in run.trace]
        print("hits    shunter      LRU  optimum")
        for part in 16, 8, 4, 2:
            with closing(self.load(self.expert_mb / part)) as program:
                for opening, resident in zip(self.openings, expected, strict=True):
                    generate(program, opening, 1, traced=True).require_same(resident)
                rates = [program.counters()["expert_cache_hit_rate"]]
            for policy in replay.least_recently_used, replay.optimum:
                rates.append(policy(trace, len(self.experts) // part))
            print(f"1/{part:<4}", *(f"{rate:8.1%}" for rate in rates))


def least_time(parts: Sequence[float], speeds: Sequence[float]) -> float:
    """For two jobs that wait for nothing, and keep these parts of their speeds side by side."""
    together = min(part / speed for part, speed in zip(parts, speeds, strict=True))
    return max(*parts, min(sum(parts), together + sum(parts) - together * sum(speeds)))


def print_medians(rounds: Sequence[Mapping[str, float]]) -> None:
    for name in rounds[0]:
        figures = [each[name] for each in rounds]
        spread = f"from {min(figures):.2f} to {max(figures):.2f}"
        print(f"{name:30}{statistics.median(figures):9.2f}  {spread}", flush=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--cache-mb", type=int)
    parts = ["partial", "whole", "hits", "reads"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--io-threads", type=int, default=Streaming().io_threads)
    options = parser.parse_args()
    benchmark = Benchmark(options.model, options.io_threads, options.rounds)
    cache_mb = benchmark.expert_mb / 4 if options.cache_mb is None else options.cache_mb
    if "partial" in options.only:
        benchmark.partial(cache_mb)
    if "reads" in options.only:
        benchmark.reads(cache_mb)
    if "whole" in options.only:
        benchmark.whole()
    if "hits" in options.only:
        benchmark.hits()


if __name__ == "__main__":
    main()
