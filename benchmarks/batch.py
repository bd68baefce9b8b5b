"""How `shunter batch` scales: time and peak memory for N lines and for ten times as many.

The model is tiny and each answer is two tokens, so that the batch's own costs show. The KV pool is
small, or it would grow as it was first touched. A run of one line gives the time of the start,
which is taken off. The small run is made before and after the large one, and the two are averaged.
Last, the large run is resumed with nothing left to do.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.harness import SHUNTER, parser
from tests.support.server import TINY
from tests.support.text import prose

PREFIXES = 50


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def write_requests(path: Path, count: int) -> None:
    """Chats, each with one of a few system messages, in no order."""
    rng = random.Random(0)
    systems = [prose(rng, 60) for _ in range(PREFIXES)]
    with path.open("w") as file:
        for number in range(count):
            texts = {"system": rng.choice(systems), "user": prose(rng, 3)}
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            body = {"messages": messages, "max_tokens": 2}
            line = {"custom_id": f"line-{number}", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def run(model: str, source: Path) -> Cost:
    target, began = source.with_suffix(".out"), time.perf_counter()
    command = [*SHUNTER, "batch", model, source, target, "--max-kv-blocks", "256", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    print(*log.splitlines()[-2:], sep="\n")
    return Cost(
        time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default=str(TINY))
    options.add_argument("--lines", type=int, default=2000, help="N")
    arguments = options.parse_args()
    model, lines = arguments.model, arguments.lines
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(folder, f"{count}.jsonl") for count in (1, lines, 10 * lines)]
        for source in sources:
            write_requests(source, int(source.stem))
        start, before, large = (run(model, source) for source in sources)
        sources[1].with_suffix(".out").unlink()
        after, resumed = (run(model, source) for source in sources[1:])
        size = sources[2].stat().st_size + sources[2].with_suffix(".out").stat().st_size
    costs = {"1 line": start, "N": before, "10 N": large, "N again": after, "resumed": resumed}
    for name, (seconds, cpu_seconds, peak_mb) in costs.items():
        print(f"{name:>8}: {seconds:6.1f} s, {cpu_seconds:6.1f} s of CPU, peak {peak_mb:.1f} MB")
    small = Cost(*map(fmean, zip(before, after, strict=True)))
    wall, cpu = ((large[i] - start[i]) / (small[i] - start[i]) for i in range(2))
    print(
        f"Ten times {lines} lines, in {size >> 20} MB of files: {wall:.2f} times the time, "
        f"{cpu:.2f} times the CPU time, and {large.peak_mb / small.peak_mb:.3f} times the memory"
    )


if __name__ == "__main__":
    main()
