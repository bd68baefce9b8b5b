"""What the prefix cache on disk saves after `kill -9`, and what writing it costs.

python -m benchmarks.prefix_cache MODEL [--tokens 7500] [--folder DIR] [SERVER FLAGS]

A server reads a long prompt, is killed and is started again: once with the folder in the page
cache, and once without. Then servers with and without a folder take turns at shorter requests,
which needs memory for the model twice. The clock runs until the last entry is written.
"""

import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import Server

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 64
"""Of the requests that measure the cost of writing."""

Start = Callable[..., AbstractContextManager[Server]]


def ask(server: Server, seed: float, length: int, tokens: int) -> tuple[float, int, list[Any]]:
    """The seconds to the first token, the cached tokens, and the log-probabilities."""
    body = {
        "prompt": random.Random(seed).choices(range(100, 500), k=length),
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 5,
        "stream_options": {"include_usage": True},
    }
    *events, last = harness.stream(server, "/v1/completions", body)
    cached = last.data["usage"]["prompt_tokens_details"]["cached_tokens"]
    return events[0].seconds, cached, [event.data["choices"] for event in events]


def flush(server: Server) -> None:
    while re.search(
        r"^shunter:disk_cache_pending_entries.*} [1-9]", server.get("/metrics").text, re.M
    ):
        time.sleep(0.01)


def leave_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restarts(start: Start, folder: Path, length: int) -> None:
    with start("--cache-dir", folder) as server:
        cold, _, expected = ask(server, 0, length, 16)
    size = sum(path.stat().st_size for path in folder.glob("*/*"))
    print(f"cold: {cold:.2f} s to the first token, and {size / 1e6:.0f} MB on disk", flush=True)
    for place in "the page cache", "the disk":
        with start("--cache-dir", folder) as server:
            if place == "the disk":
                leave_page_cache(folder)
            seconds, cached, answer = ask(server, 0, length, 16)
        if answer != expected:
            sys.exit("The log-probabilities differ")
        print(
            f"from {place}: {seconds:.3f} s, {cold / seconds:.1f} times sooner, {cached} of "
            f"{length} tokens cached, identical log-probabilities",
            flush=True,
        )


def writing(start: Start, folder: Path, rounds: int) -> None:
    def seconds(server: Server, length: int, tokens: int, seed: int) -> float:
        began = time.perf_counter()
        ask(server, seed + tokens / 1000, length, tokens)
        flush(server)
        return time.perf_counter() - began

    plain = ("--speculative", "off")  # Its choices follow the clock, which adds noise.
    with start(*plain) as without, start(*plain, "--cache-dir", folder) as cached:
        for name, *sizes in ("prefill", PROMPT_TOKENS, 1), ("decode", 8, OUTPUT_TOKENS):
            sides = {
                f"{name} without a folder": partial(seconds, without, *sizes),
                f"{name} with one": partial(seconds, cached, *sizes),
            }
            harness.print_ratios(harness.take_turns(sides, rounds), "s")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=7500, help="0 measures only the writing")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only the restarts")
    parser.add_argument("--folder", default=".", help="A temporary one is made in this one")
    arguments, flags = parser.parse_known_args()
    start = partial(harness.serve, arguments.model, *flags)
    for measure, count in (restarts, arguments.tokens), (writing, arguments.rounds):
        if count:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                measure(start, Path(folder), count)


if __name__ == "__main__":
    main()
